package apiserver

import (
	"encoding/json"
	"log"
	"net/http"
	"strings"

	"go.uber.org/zap"

	"github.com/goiser/goiser/target/api"
)

// audit logs a request for a change, with who made it and how it ended. The input is nil if it was not read.
func (s *Server) audit(route route, r *http.Request, who caller, input any, err error) {
	fields := []zap.Field{zap.String("action", route.name), zap.String("path", shorten(r.URL.Path)), zap.String("by", who.name)}
	if who.remote {
		fields = append(fields, zap.String("from", r.RemoteAddr))
	}
	if route.isReload() && r.URL.Query().Get("force") == "true" {
		fields = append(fields, zap.Bool("force", true))
	}
	if _, empty := input.(none); !empty && input != nil {
		request, _ := json.Marshal(withoutSecrets(input)) // It was decoded from JSON, so it can be encoded.
		if err != nil && len(request) > maxQuoted {
			fields = append(fields, zap.String("request", shorten(string(request))))
		} else {
			fields = append(fields, zap.Reflect("request", json.RawMessage(request)))
		}
	}
	if err == nil {
		s.log.Info("API change", fields...)
		return
	}
	refusal, message := asRefusal(err), "API change refused"
	if route.isReload() {
		s.log.Warn(message, append(fields, zap.String("error", refusal.Message))...)
		return
	}
	if refusal.Code == api.Unavailable || refusal.Code == api.Internal {
		message = "API change failed, and may yet take effect"
	}
	s.log.Warn(message, append(fields, zap.String("code", string(refusal.Code)), zap.String("error", refusal.Message))...)
}

func withoutSecrets(input any) any {
	host, ok := input.(api.HostSettings)
	if !ok {
		return input
	}
	for _, c := range []*api.Credentials{&host.CHAP, &host.MutualCHAP, &host.PreviousCHAP, &host.PreviousMutualCHAP} {
		if c.Secret != "" {
			c.Secret = "***"
		}
	}
	return host
}

// newConnectionLog returns a log for net/http. Its lines become a field, since they can hold a peer's text.
func newConnectionLog(to *zap.Logger) *log.Logger { return log.New(connectionLog{to}, "", 0) }

type connectionLog struct{ *zap.Logger }

func (l connectionLog) Write(line []byte) (int, error) {
	text, level := strings.TrimSpace(string(line)), zap.WarnLevel
	if strings.HasSuffix(text, ": EOF") {
		level = zap.DebugLevel // Health probes connect and hang up all day.
	}
	l.Log(level, "API connection failed", zap.String("error", shorten(text)))
	return len(line), nil
}
