package apiserver

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/target/api"
)

const (
	// fileTimeout is how long a start or a reload waits for the certificates' files.
	fileTimeout = 5 * time.Second
	// retryInterval is how often the server retries after a fault in the API's address or files.
	retryInterval = 2 * time.Second
	slowFiles     = "the API's certificates have not been read yet, because their filesystem does not answer; they take effect when it does"
)

// network is the API's listener on the network. The disks do not depend on it, so a fault in its address or its
// files stops neither a start nor a reload. The server reports the fault, and retries until it is gone.
type network struct {
	access      atomic.Pointer[access]
	certificate atomic.Pointer[tls.Certificate]

	mu       sync.Mutex
	closed   bool
	settings config.API
	// cancel stops the goroutine that puts those settings into effect.
	cancel context.CancelFunc
	// server and listener are nil while nothing listens.
	server   *http.Server
	listener net.Listener
}

// Configure makes the server listen on the network as the settings say, or stop if they have no address.
// The tokens are in force when it returns, whatever else is wrong. It logs each fault that it reports.
func (s *Server) Configure(settings config.API) api.ReloadReport {
	n := &s.network
	ctx, cancel := context.WithCancel(context.Background())
	changes := n.adopt(settings, cancel)
	first := make(chan api.ReloadReport, 1)
	go s.keepConfigured(ctx, first)
	select {
	case report := <-first:
		report.Changes = append(changes, report.Changes...)
		return report
	case <-time.After(fileTimeout):
		n.distrustClientCertificates(ctx, first)
		s.log.Error(slowFiles)
		return api.ReloadReport{Changes: changes, Warnings: []string{slowFiles}}
	}
}

// Preview returns the changes that [Server.Configure] would make.
func (s *Server) Preview(settings config.API) []string {
	read := make(chan certificates, 1)
	go func() { read <- readCertificates(settings) }()
	n := &s.network
	n.mu.Lock()
	changes := describeSettings(n.settings, settings)
	sameAuthorityFile := n.settings.ClientCAFile == settings.ClientCAFile
	n.mu.Unlock()
	select {
	case files := <-read:
		if !sameAuthorityFile { // The settings' changes have a line for that.
			files.authorities = nil
		}
		return append(changes, n.describeCertificates(files)...)
	case <-time.After(fileTimeout):
		return changes
	}
}

// adopt applies the part of the new settings that needs no file. That includes every change that revokes access.
func (n *network) adopt(settings config.API, cancel context.CancelFunc) (changes []string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.cancel != nil {
		n.cancel()
	}
	next := newAccess(settings.Tokens, nil)
	if former := n.access.Load(); former != nil && settings.ClientCAFile == n.settings.ClientCAFile {
		next.authorities = former.authorities
	}
	n.access.Store(next)
	if settings.Listen != n.settings.Listen {
		n.stopListening()
	}
	changes = describeSettings(n.settings, settings)
	n.settings, n.cancel = settings, cancel
	return changes
}

// distrustClientCertificates refuses all client certificates while the files cannot be read, because the
// administrator may just have removed an authority from them.
func (n *network) distrustClientCertificates(ctx context.Context, first chan api.ReloadReport) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if ctx.Err() == nil && len(first) == 0 {
		n.access.Store(newAccess(n.settings.Tokens, nil))
	}
}

// keepConfigured reads the files and listens, and retries until there is no fault or ctx ends. It sends the
// outcome of the first attempt to first.
func (s *Server) keepConfigured(ctx context.Context, first chan<- api.ReloadReport) {
	n := &s.network
	n.mu.Lock()
	settings := n.settings
	n.mu.Unlock()
	var faults []string
	for {
		files := readCertificates(settings)
		var report api.ReloadReport
		n.mu.Lock()
		if ctx.Err() == nil && !n.closed {
			report = s.install(files)
		}
		if first != nil {
			first <- report
			first = nil
		}
		n.mu.Unlock()
		for _, fault := range report.Warnings {
			if !slices.Contains(faults, fault) {
				s.log.Error("the API has a fault; the disks are still served", zap.String("fault", fault))
			}
		}
		faults = report.Warnings
		if len(faults) == 0 {
			return
		}
		select {
		case <-time.After(retryInterval):
		case <-ctx.Done():
			return
		}
	}
}

// install puts the files into effect, and listens. The caller holds the network's lock.
func (s *Server) install(files certificates) (report api.ReloadReport) {
	n := &s.network
	warn := func(format string, args ...any) {
		report.Warnings = append(report.Warnings, fmt.Sprintf(format, args...))
	}
	report.Changes = n.describeCertificates(files)
	n.access.Store(newAccess(n.settings.Tokens, files.authorities))
	if files.authoritiesErr != nil {
		warn("the API takes no client certificate until client_ca is corrected: %v", files.authoritiesErr)
	}
	switch {
	case files.serverErr == nil:
		n.certificate.Store(files.server)
	case n.certificate.Load() != nil:
		warn("the API keeps its former certificate until the files are corrected: %v", files.serverErr)
	default:
		warn("the API is not on the network until the files are corrected: %v", files.serverErr)
	}
	if n.listener == nil && n.certificate.Load() != nil {
		if err := s.listen(); err != nil {
			warn("the API is not on the network: %v; free the address, or choose another", err)
		}
	}
	return report
}

func (s *Server) listen() error {
	n := &s.network
	ctx, cancel := context.WithTimeout(context.Background(), fileTimeout) // The address may be a name to resolve.
	defer cancel()
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", n.settings.Listen)
	if err != nil {
		return err
	}
	connections := newConnections()
	n.listener = listener
	n.server = s.newHTTPServer(func(r *http.Request) (caller, error) {
		who, err := n.access.Load().identify(r)
		if err == nil && !connections.markAuthenticated(r) {
			err = api.Unavailable.Errorf("the API has %d connections already; close some, and ask again", maxAuthenticated)
		}
		return who, err
	})
	n.server.ConnContext, n.server.ConnState = connections.add, connections.changeState
	go s.serve(n.server, tls.NewListener(listener, &tls.Config{GetConfigForClient: n.tlsConfig}))
	s.log.Info("serving the API", zap.String("url", "https://"+listener.Addr().String()))
	return nil
}

// tlsConfig asks for a client certificate and leaves it unverified, because access verifies it for each request.
func (n *network) tlsConfig(*tls.ClientHelloInfo) (*tls.Config, error) {
	current := &tls.Config{MinVersion: tls.VersionTLS12, SessionTicketsDisabled: true}
	if certificate := n.certificate.Load(); certificate != nil {
		current.Certificates = []tls.Certificate{*certificate}
	}
	current.ClientCAs = n.access.Load().authorities
	if current.ClientCAs != nil {
		current.ClientAuth = tls.RequestClientCert
	}
	return current, nil
}

func (n *network) stopListening() {
	if n.listener == nil {
		return
	}
	n.server.Close()
	n.listener.Close() // The server may not have taken it yet, and the address must be free at once.
	n.server, n.listener = nil, nil
}

func (n *network) close() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.closed = true
	if n.cancel != nil {
		n.cancel()
	}
	n.stopListening()
}
