// Package certtest makes TLS certificates for tests.
package certtest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// Lifetime outlasts any test.
const Lifetime = 24 * time.Hour

// Files are the paths of a certificate and its key, in PEM format.
type Files struct{ Certificate, Key string }

// Authority signs certificates.
type Authority struct {
	// File has its own certificate.
	File        string
	certificate *x509.Certificate
	key         *ecdsa.PrivateKey
}

// NewAuthority returns a new self-signed authority.
func NewAuthority(t testing.TB) *Authority {
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "test authority"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign}
	a := &Authority{certificate: template, key: newKey(t)}
	var files Files
	a.certificate, files = a.sign(t, template, a.key, Lifetime)
	a.File = files.Certificate
	return a
}

// Pool returns a pool that trusts only this authority.
func (a *Authority) Pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(a.certificate)
	return pool
}

// Server signs a server's certificate for 127.0.0.1 and the other addresses.
func (a *Authority) Server(t testing.TB, addresses ...net.IP) Files {
	_, files := a.sign(t, &x509.Certificate{
		Subject: pkix.Name{CommonName: "server"}, IPAddresses: append(addresses, net.IPv4(127, 0, 0, 1)),
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, newKey(t), Lifetime)
	return files
}

// Client signs a client's certificate, which has expired if its lifetime is negative.
func (a *Authority) Client(t testing.TB, name string, lifetime time.Duration) Files {
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	_, files := a.sign(t, template, newKey(t), lifetime)
	return files
}

func (a *Authority) sign(t testing.TB, template *x509.Certificate, key *ecdsa.PrivateKey, lifetime time.Duration) (*x509.Certificate, Files) {
	template.NotBefore, template.NotAfter = time.Now().Add(-2*Lifetime), time.Now().Add(lifetime)
	signed, err := x509.CreateCertificate(rand.Reader, template, a.certificate, key.Public(), a.key)
	check(t, err)
	certificate, err := x509.ParseCertificate(signed)
	check(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	check(t, err)
	dir := t.TempDir()
	files := Files{Certificate: filepath.Join(dir, "certificate.pem"), Key: filepath.Join(dir, "key.pem")}
	check(t, os.WriteFile(files.Certificate, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: signed}), 0o600))
	check(t, os.WriteFile(files.Key, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}), 0o600))
	return certificate, files
}

func newKey(t testing.TB) *ecdsa.PrivateKey {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(t, err)
	return key
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
