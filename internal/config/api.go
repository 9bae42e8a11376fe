package config

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"strings"

	"github.com/goiser/goiser/internal/storagefile"
)

// A token must be long enough not to be guessed, and short enough to fit in an HTTP header.
const (
	minToken = 16
	maxToken = 1024
)

const exampleAPIAddress = "192.0.2.1:9288"

// API says how the management API is served on the network. If Listen is set, then so are CertificateFile,
// KeyFile, and at least one of ClientCAFile and Tokens. The paths are absolute.
type API struct {
	Listen                                 string
	CertificateFile, KeyFile, ClientCAFile string
	Tokens                                 []Token
}

// ReadCertificate reads the server's certificate and its key. It can block for ever, like any call into storage.
func (a API) ReadCertificate() (tls.Certificate, error) {
	certificate, err := storagefile.ReadFile(a.CertificateFile)
	if err != nil {
		return tls.Certificate{}, err
	}
	key, err := storagefile.ReadFile(a.KeyFile)
	if err != nil {
		return tls.Certificate{}, err
	}
	return tls.X509KeyPair(certificate, key)
}

// ReadClientCA reads the authorities that sign clients' certificates. It too can block for ever.
func (a API) ReadClientCA() (*x509.CertPool, error) {
	text, err := storagefile.ReadFile(a.ClientCAFile)
	if err != nil {
		return nil, err
	}
	authorities := x509.NewCertPool()
	if !authorities.AppendCertsFromPEM(text) {
		return nil, fmt.Errorf("%s holds no certificate in PEM format", a.ClientCAFile)
	}
	return authorities, nil
}

// Token is a bearer token. No two tokens have the same name or the same secret.
type Token struct {
	Name, Secret string
	ReadOnly     bool
}

func (p *planner) api(key Key, entry APIEntry) API {
	api := API{
		Listen:          strings.TrimSpace(entry.Listen),
		CertificateFile: p.path(key.with("certificate"), entry.Certificate),
		KeyFile:         p.path(key.with("key"), entry.Key),
		ClientCAFile:    p.path(key.with("client_ca"), entry.ClientCA),
		Tokens:          p.tokens(key.with("token"), entry.Tokens),
	}
	switch {
	case api.Listen+api.CertificateFile+api.KeyFile+api.ClientCAFile == "" && len(api.Tokens) == 0:
	case api.Listen == "":
		p.fail(key.with("listen"), "is missing; give an address like %s, or remove [api] to use only the control socket", exampleAPIAddress)
	case api.CertificateFile == "":
		p.fail(key.with("certificate"), "is missing; on the network the API needs TLS, so give a certificate and its key as PEM files")
	case api.KeyFile == "":
		p.fail(key.with("key"), "is missing; give the PEM file with the certificate's private key")
	case api.ClientCAFile == "" && len(api.Tokens) == 0:
		p.fail(key, "would be open to anyone who can reach %s; add an [[api.token]], or give client_ca", api.Listen)
	default:
		p.checkHostPort(key.with("listen"), api.Listen, exampleAPIAddress)
		p.inspectCertificates(key, api)
	}
	return api
}

// inspectCertificates only warns, because the disks do not depend on these files.
func (p *planner) inspectCertificates(key Key, api API) {
	if _, err := api.ReadCertificate(); err != nil {
		p.warn(key.with("certificate"), "cannot be used (%w); give a certificate and its key as PEM files", err)
	}
	p.warnIfPublic(key.with("key"), api.KeyFile)
	if api.ClientCAFile == "" {
		return
	}
	if _, err := api.ReadClientCA(); err != nil {
		p.warn(key.with("client_ca"), "cannot be used (%w); give the authorities' certificates as a PEM file", err)
	}
}

func (p *planner) tokens(key Key, entries []TokenEntry) (tokens []Token) {
	names, owners := map[string]bool{}, map[string]string{}
	for i, entry := range entries {
		token := p.token(key.with(i), entry)
		if names[token.Name] {
			p.fail(key.with(i, "name"), "there are two tokens named %q; rename one", token.Name)
		} else if other, taken := owners[token.Secret]; taken {
			p.fail(key.with(i), "the tokens %q and %q have the same secret; give each its own", other, token.Name)
		}
		names[token.Name], owners[token.Secret] = true, token.Name
		tokens = append(tokens, token)
	}
	return tokens
}

func (p *planner) token(key Key, entry TokenEntry) Token {
	token := Token{Name: strings.TrimSpace(entry.Name), Secret: entry.Secret, ReadOnly: entry.ReadOnly}
	if token.Name == "" {
		p.fail(key.with("name"), "is missing; give the name by which the log shows who made a change")
	}
	p.checkName(key.with("name"), token.Name)
	secretKey := key.with("secret_file")
	switch {
	case entry.Secret != "" && entry.SecretFile != "":
		p.fail(secretKey, "is given beside secret; remove one")
	case entry.Secret != "":
		secretKey = key.with("secret")
	case entry.SecretFile != "":
		token.Secret = p.readSecret(secretKey, entry.SecretFile)
	default:
		p.fail(secretKey, "is missing; a token needs a secret")
	}
	unfit := func(r rune) bool { return r <= ' ' || r > '~' }
	if len(token.Secret) < minToken || len(token.Secret) > maxToken || strings.ContainsFunc(token.Secret, unfit) {
		p.fail(secretKey, "a token needs %d to %d ASCII characters, and no spaces; make one with: openssl rand -hex 32", minToken, maxToken)
	}
	return token
}
