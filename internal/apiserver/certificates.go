package apiserver

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/storagefile"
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
	if settings.ClientCAFile == "" {
		return c
	}
	authorities := x509.NewCertPool()
	text, err := storagefile.ReadFile(settings.ClientCAFile)
	switch {
	case err != nil:
		c.authoritiesErr = err
	case !authorities.AppendCertsFromPEM(text):
		c.authoritiesErr = fmt.Errorf("%s holds no certificate in PEM format", settings.ClientCAFile)
	default:
		c.authorities = authorities
	}
	return c
}
