package apiserver

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/goiser/goiser/target/api"
)

// maxQuoted is how many bytes of a message or a refused request are repeated, in an answer or in the log.
const maxQuoted = 4096

func (rt route) answer(w http.ResponseWriter, output any, err error) {
	switch {
	case err != nil && rt.isReload() && !errors.As(err, new(*api.Error)):
		startAnswer(w)
		http.Error(w, err.Error(), http.StatusConflict)
	case err != nil:
		refuse(w, err)
	case rt.method == http.MethodDelete:
		startAnswer(w)
		w.WriteHeader(http.StatusNoContent)
	default:
		writeJSON(w, http.StatusOK, output)
	}
}

func refuse(w http.ResponseWriter, err error) {
	refusal := asRefusal(err)
	if refusal.Code == api.Unauthorized {
		w.Header().Set("WWW-Authenticate", "Bearer")
	}
	writeJSON(w, statusOf(refusal.Code), refusal)
}

func asRefusal(err error) *api.Error {
	code, message := api.Internal, err.Error()
	if refusal, ok := errors.AsType[*api.Error](err); ok {
		code = refusal.Code
	} else if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled) {
		code, message = api.Unavailable, "the request did not finish in time; see the server's log, and ask again"
	}
	return &api.Error{Code: code, Message: shorten(message)}
}

// shorten keeps both ends of a long text, since a message ends with its remedy.
func shorten(text string) string {
	if len(text) <= maxQuoted {
		return text
	}
	return strings.ToValidUTF8(text[:maxQuoted/2]+"..."+text[len(text)-maxQuoted/2:], "")
}

func statusOf(code api.Code) int {
	switch code {
	case api.Invalid:
		return http.StatusBadRequest
	case api.Unauthorized:
		return http.StatusUnauthorized
	case api.Forbidden:
		return http.StatusForbidden
	case api.NotFound:
		return http.StatusNotFound
	case api.Exists, api.InUse:
		return http.StatusConflict
	case api.TooLarge:
		return http.StatusRequestEntityTooLarge
	case api.Unsupported:
		return http.StatusUnprocessableEntity
	case api.Unavailable:
		return http.StatusServiceUnavailable
	case api.Full:
		return http.StatusInsufficientStorage
	}
	return http.StatusInternalServerError
}

func startAnswer(w http.ResponseWriter) {
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(clientTimeout)) // It fails only if the client is gone.
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
}

func writeJSON(w http.ResponseWriter, status int, body any) {
	startAnswer(w)
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // It fails only if the client is gone.
}
