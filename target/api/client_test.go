package api_test

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/goiser/goiser/target/api"
)

// Calls to a real server are tested in internal/apiserver. These are answers that our server never gives.
func TestOnlyOurServerCanRefuseOrConfirm(t *testing.T) {
	for what, c := range map[string]struct {
		answer http.HandlerFunc
		want   api.Code
	}{
		// NotFound would tell the caller that the export is absent.
		"an older server": {http.NotFound, api.Unsupported},
		"a proxy's error": {func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "{}", http.StatusBadGateway) }, ""},
		"a web server":    {func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "{}") }, ""},
		"a crash":         {func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, ""},
		"a redirect": {func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/elsewhere" {
				w.WriteHeader(http.StatusNoContent)
				return
			}
			http.Redirect(w, r, "/elsewhere", http.StatusTemporaryRedirect)
		}, ""},
	} {
		t.Run(what, func(t *testing.T) {
			server := httptest.NewTLSServer(c.answer)
			defer server.Close()
			config := &tls.Config{RootCAs: x509.NewCertPool()}
			config.RootCAs.AddCert(server.Certificate())
			client, err := api.Remote(server.URL, "token", config)
			if err != nil {
				t.Fatal(err)
			}
			defer client.Close()
			err = client.RemoveExport(t.Context(), "disk", "host")
			var got api.Code
			if refusal, ok := errors.AsType[*api.Error](err); ok {
				got = refusal.Code
			}
			if err == nil || got != c.want {
				t.Errorf("got %#v, want the code %q", err, c.want)
			}
		})
	}
}

func TestAnAbsentServerIsNoRefusal(t *testing.T) {
	if _, err := api.Local(t.TempDir()).Disk(t.Context(), "disk"); err == nil || errors.As(err, new(*api.Error)) {
		t.Errorf("got %#v", err)
	}
}
