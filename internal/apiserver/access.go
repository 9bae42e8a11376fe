package apiserver

import (
	"crypto/sha256"
	"crypto/x509"
	"net/http"
	"strings"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/target/api"
)

// caller is who sent a request.
type caller struct {
	// name is for the log.
	name     string
	remote   bool
	readOnly bool
}

type callerKey struct{}

func (c caller) mayUse(route route, r *http.Request) error {
	switch {
	case c.remote && route.isReload():
		return api.Forbidden.Errorf("a reload is not offered on the network; run 'iser-target reload' on the server")
	case c.readOnly && route.isChange():
		return api.Forbidden.Errorf("the %s is read-only; use one that may make changes", c.name)
	case new(http.CrossOriginProtection).Check(r) != nil: // A browser presents its client certificate for any page.
		return api.Forbidden.Errorf("a web page from another site may not make changes; send the request from a program")
	}
	return nil
}

// access is who may use the API on the network. It is replaced, never changed.
type access struct {
	// tokens is keyed by the digests of the secrets, so that the time a look-up takes reveals nothing about a
	// secret.
	tokens map[[sha256.Size]byte]config.Token
	// authorities is nil if no client certificate is accepted.
	authorities *x509.CertPool
}

func newAccess(tokens []config.Token, authorities *x509.CertPool) *access {
	a := &access{tokens: make(map[[sha256.Size]byte]config.Token), authorities: authorities}
	for _, token := range tokens {
		a.tokens[sha256.Sum256([]byte(token.Secret))] = token
	}
	return a
}

// identify authenticates a request. It runs for every request, so a reload takes effect on connections that are
// already open. If a request has a token, its client certificate is ignored.
func (a *access) identify(r *http.Request) (caller, error) {
	if header, given := r.Header["Authorization"]; given {
		scheme, secret, _ := strings.Cut(header[0], " ")
		token, known := a.tokens[sha256.Sum256([]byte(strings.TrimSpace(secret)))]
		if !known || !strings.EqualFold(scheme, "Bearer") {
			return caller{}, api.Unauthorized.Errorf("the token is not one of this server's; check it, and send it as: Authorization: Bearer TOKEN")
		}
		return caller{name: "token " + token.Name, remote: true, readOnly: token.ReadOnly}, nil
	}
	chain := r.TLS.PeerCertificates
	if len(chain) == 0 || a.authorities == nil {
		return caller{}, api.Unauthorized.Errorf("the request has no token, nor a client certificate that this server takes; send one")
	}
	options := x509.VerifyOptions{Roots: a.authorities, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	for _, certificate := range chain[1:] {
		options.Intermediates.AddCert(certificate)
	}
	if _, err := chain[0].Verify(options); err != nil {
		return caller{}, api.Unauthorized.Errorf("the client certificate is refused (%.200v); use a current one for clients, signed by the server's client_ca", err)
	}
	return caller{name: "certificate " + chain[0].Subject.String() + ", serial " + chain[0].SerialNumber.Text(16), remote: true}, nil
}
