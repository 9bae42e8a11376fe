package apiserver

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/goiser/goiser/internal/certtest"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/controlsocket"
	"github.com/goiser/goiser/target/api"
)

const (
	adminToken  = "admin-0123456789abcdef"
	readerToken = "reader-0123456789abcdef"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain: %s", what)
		}
	}
}

func codeOf(err error) api.Code {
	if refusal, ok := errors.AsType[*api.Error](err); ok {
		return refusal.Code
	}
	return ""
}

// fixture is a server whose backend only records the calls that it gets.
type fixture struct {
	*Server
	t         *testing.T
	stateDir  string
	authority *certtest.Authority
	settings  config.API

	mu    sync.Mutex
	calls []string
	err   error // What the backend returns.
	lines strings.Builder
}

func newFixture(t *testing.T) *fixture {
	s := &fixture{t: t, stateDir: t.TempDir(), authority: certtest.NewAuthority(t)}
	log := zap.New(zapcore.NewCore(zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig()), zapcore.AddSync(s), zap.InfoLevel))
	s.Server = New(Backend{
		Inventory:  recorder{s},
		Sessions:   func() []api.Session { _ = s.note("Sessions"); return nil },
		EndSession: func(id uint64) bool { return s.note("EndSession", id) == nil },
		Status:     func() Status { _ = s.note("Status"); return Status{PID: 7} },
		Reload: func(_ context.Context, options api.ReloadOptions) (api.ReloadReport, error) {
			return api.ReloadReport{}, s.note("Reload", options)
		},
	}, log)
	socket, err := controlsocket.Listen(s.stateDir)
	check(t, err)
	s.ServeControl(socket)
	t.Cleanup(s.Close)
	files := s.authority.Server(t)
	s.settings = config.API{
		Listen: "127.0.0.1:0", CertificateFile: files.Certificate, KeyFile: files.Key, ClientCAFile: s.authority.File,
		Tokens: []config.Token{{Name: "admin", Secret: adminToken}, {Name: "reader", Secret: readerToken, ReadOnly: true}},
	}
	return s
}

// Write takes the server's log.
func (s *fixture) Write(line []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lines.Write(line)
}

func (s *fixture) logged() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lines.String()
}

func (s *fixture) note(method string, args ...any) error {
	text, err := json.Marshal(args)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls = append(s.calls, fmt.Sprintf("%s %s", method, text))
	return errors.Join(err, s.err)
}

// takeCalls returns what the backend has been asked since the last time.
func (s *fixture) takeCalls() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	calls := strings.Join(s.calls, "\n")
	s.calls = nil
	return calls
}

func (s *fixture) failWith(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = err
}

// online applies the settings, and expects no fault.
func (s *fixture) online() *fixture {
	s.t.Helper()
	s.Configure(s.settings)
	eventually(s.t, "the API listens", func() bool { return s.addr() != "" })
	return s
}

func (s *fixture) addr() string {
	s.network.mu.Lock()
	defer s.network.mu.Unlock()
	if s.network.listener == nil {
		return ""
	}
	return s.network.listener.Addr().String()
}

func (s *fixture) local() *api.Client { return api.Local(s.stateDir) }

func (s *fixture) remote(token string, certificate ...certtest.Files) *api.Client {
	tlsConfig := &tls.Config{RootCAs: s.authority.Pool()}
	for _, files := range certificate {
		pair, err := tls.LoadX509KeyPair(files.Certificate, files.Key)
		check(s.t, err)
		tlsConfig.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }
	}
	client, err := api.Remote("https://"+s.addr(), token, tlsConfig)
	check(s.t, err)
	s.t.Cleanup(client.Close)
	return client
}

// send makes a request as curl would, on the control socket or with a token on the network.
func (s *fixture) send(token, request string, body io.Reader, headers ...string) (status int, answer string) {
	s.t.Helper()
	transport, base := &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: s.authority.Pool()}}, "https://"+s.addr()
	transport.ExpectContinueTimeout = time.Minute // With zero, it would ignore Expect and send the body at once.
	if token == "" {
		base = "http://server"
		transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) { return controlsocket.Dial(ctx, s.stateDir) }
	}
	method, path, _ := strings.Cut(request, " ")
	r, err := http.NewRequestWithContext(s.t.Context(), method, base+path, body)
	check(s.t, err)
	for _, header := range append(headers, "Authorization: Bearer "+token) {
		name, value, _ := strings.Cut(header, ": ")
		r.Header.Set(name, value)
	}
	response, err := transport.RoundTrip(r)
	check(s.t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	check(s.t, err)
	return response.StatusCode, string(text)
}

// recorder is the fixture's inventory.
type recorder struct{ *fixture }

func (r recorder) Pools(context.Context) ([]api.Pool, error) {
	return nil, r.note("Pools")
}

func (r recorder) Disks(context.Context) ([]api.Disk, error) {
	return nil, r.note("Disks")
}

func (r recorder) Disk(_ context.Context, name string) (api.Disk, error) {
	return api.Disk{}, r.note("Disk", name)
}

func (r recorder) CreateDisk(_ context.Context, disk api.NewDisk) (api.Disk, error) {
	return api.Disk{}, r.note("CreateDisk", disk)
}

func (r recorder) ResizeDisk(_ context.Context, name string, size int64) (api.Disk, error) {
	return api.Disk{}, r.note("ResizeDisk", name, size)
}

func (r recorder) LimitDisk(_ context.Context, name string, change api.LimitChange) (api.Disk, error) {
	return api.Disk{}, r.note("LimitDisk", name, change)
}

func (r recorder) ReopenDisk(_ context.Context, name string) (api.Disk, error) {
	return api.Disk{}, r.note("ReopenDisk", name)
}

func (r recorder) DeleteDisk(_ context.Context, name string) error {
	return r.note("DeleteDisk", name)
}

func (r recorder) Snapshots(_ context.Context, disk string) ([]api.Snapshot, error) {
	return nil, r.note("Snapshots", disk)
}

func (r recorder) Snapshot(_ context.Context, name string) (api.Snapshot, error) {
	return api.Snapshot{}, r.note("Snapshot", name)
}

func (r recorder) CreateSnapshots(_ context.Context, names []string) (api.TakenSnapshots, error) {
	return api.TakenSnapshots{}, r.note("CreateSnapshots", names)
}

func (r recorder) RevertSnapshot(_ context.Context, name string) (api.Disk, error) {
	return api.Disk{}, r.note("RevertSnapshot", name)
}

func (r recorder) DeleteSnapshot(_ context.Context, name string) error {
	return r.note("DeleteSnapshot", name)
}

func (r recorder) Hosts(context.Context) ([]api.Host, error) {
	return nil, r.note("Hosts")
}

func (r recorder) Host(_ context.Context, name string) (api.Host, error) {
	return api.Host{}, r.note("Host", name)
}

func (r recorder) AddHost(_ context.Context, host api.HostSettings) (api.Host, error) {
	return api.Host{}, r.note("AddHost", host)
}

func (r recorder) SetHost(_ context.Context, host api.HostSettings) (api.Host, error) {
	return api.Host{}, r.note("SetHost", host)
}

func (r recorder) LimitHost(_ context.Context, name string, change api.LimitChange) (api.Host, error) {
	return api.Host{}, r.note("LimitHost", name, change)
}

func (r recorder) RemoveHost(_ context.Context, name string) error {
	return r.note("RemoveHost", name)
}

func (r recorder) Exports(context.Context) ([]api.Export, error) {
	return nil, r.note("Exports")
}

func (r recorder) AddExport(_ context.Context, export api.NewExport) (api.Export, error) {
	return api.Export{}, r.note("AddExport", export)
}

func (r recorder) RemoveExport(_ context.Context, disk, host string) error {
	return r.note("RemoveExport", disk, host)
}
