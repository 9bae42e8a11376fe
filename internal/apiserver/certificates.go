package apiserver

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"

	"github.com/goiser/goiser/internal/config"
)

// certificates holds the contents of the API's certificate files. A part that cannot be used is nil, and its error
// is set.
type certificates struct {
	server      *tls.Certificate
	authorities *x509.CertPool

	serverErr, authoritiesErr error
}

// readCertificates can block for ever, like any call into storage.
func readCertificates(settings config.API) (c certificates) {
	if settings.Listen == "" {
		return c
	}
	if server, err := settings.ReadCertificate(); err != nil {
		c.serverErr = fmt.Errorf("its certificate and key cannot be used: %w", err)
	} else {
		c.server = &server
	}
	if settings.ClientCAFile != "" {
		c.authorities, c.authoritiesErr = settings.ReadClientCA()
	}
	return c
}
