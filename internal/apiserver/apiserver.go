// Package apiserver answers the management API, on the control socket and on the network.
//
// A request passes these stages: its caller is identified (control.go, access.go), its route is found
// (routes.go), its input is read (request.go), the backend does the work, a change is logged (audit.go),
// and the answer is written (answer.go).
package apiserver

import (
	"context"
	"errors"
	"net"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

const (
	// clientTimeout is how long a client may take to send a request or to read an answer, and how long
	// it may stay idle.
	clientTimeout = 30 * time.Second
	// workTimeout is how long a request may wait for storage before it is answered with api.Unavailable.
	workTimeout   = 45 * time.Second
	maxHeaderSize = 16 << 10
	// Unauthenticated clients can cause at most unauthenticatedLines log lines with the same message in each
	// unauthenticatedInterval.
	unauthenticatedLines    = 10
	unauthenticatedInterval = time.Minute
)

// Inventory holds the pools, disks, snapshots, hosts and exports. Its methods are those of [api.Client],
// and they return when their context ends.
type Inventory interface {
	Pools(context.Context) ([]api.Pool, error)

	Disks(context.Context) ([]api.Disk, error)
	Disk(ctx context.Context, name string) (api.Disk, error)
	CreateDisk(context.Context, api.NewDisk) (api.Disk, error)
	ResizeDisk(ctx context.Context, name string, size int64) (api.Disk, error)
	LimitDisk(ctx context.Context, name string, change api.LimitChange) (api.Disk, error)
	ReopenDisk(ctx context.Context, name string) (api.Disk, error)
	DeleteDisk(ctx context.Context, name string) error

	Snapshots(ctx context.Context, disk string) ([]api.Snapshot, error)
	Snapshot(ctx context.Context, name string) (api.Snapshot, error)
	CreateSnapshots(ctx context.Context, names []string) (api.TakenSnapshots, error)
	RevertSnapshot(ctx context.Context, name string) (api.Disk, error)
	DeleteSnapshot(ctx context.Context, name string) error

	Hosts(context.Context) ([]api.Host, error)
	Host(ctx context.Context, name string) (api.Host, error)
	AddHost(context.Context, api.HostSettings) (api.Host, error)
	SetHost(context.Context, api.HostSettings) (api.Host, error)
	LimitHost(ctx context.Context, name string, change api.LimitChange) (api.Host, error)
	RemoveHost(ctx context.Context, name string) error

	Exports(context.Context) ([]api.Export, error)
	AddExport(context.Context, api.NewExport) (api.Export, error)
	RemoveExport(ctx context.Context, disk, host string) error
}

// Backend does what the API is asked for.
type Backend struct {
	Inventory
	Sessions   func() []api.Session
	EndSession func(id uint64) (found bool)
	Status     func() Status
	Reload     func(context.Context, api.ReloadOptions) (api.ReloadReport, error)
}

// Status is the state of a running server at one moment.
type Status struct {
	Version string    `json:"version"`
	PID     int       `json:"pid"`
	Started time.Time `json:"started"`
	URLs    []string  `json:"urls"`
	target.Status
}

// Server answers the API for one backend. It is safe for concurrent use.
type Server struct {
	log *zap.Logger
	// unauthenticatedLog is for events that any client on the network can cause. It drops lines that come too often.
	unauthenticatedLog *zap.Logger
	mux                *http.ServeMux
	control            *http.Server
	socket             net.Listener
	network            network
}

// New returns a server that listens nowhere until [Server.ServeControl] or [Server.Configure].
func New(backend Backend, log *zap.Logger) *Server {
	sample := func(core zapcore.Core) zapcore.Core {
		return zapcore.NewSamplerWithOptions(core, unauthenticatedInterval, unauthenticatedLines, 0)
	}
	s := &Server{log: log, unauthenticatedLog: log.WithOptions(zap.WrapCore(sample)), mux: http.NewServeMux()}
	s.register(routes(backend))
	s.control = s.newHTTPServer(identifyProcess)
	s.control.ConnContext = withProcess
	return s
}

// ServeControl starts to answer on the control socket, which it then owns. It is called at most once.
func (s *Server) ServeControl(socket net.Listener) {
	s.socket = socket
	go s.serve(s.control, socket)
}

// Close closes the listeners and the connections, which cancels the requests in progress.
func (s *Server) Close() {
	s.control.Close()
	if s.socket != nil {
		s.socket.Close() // The HTTP server may not have taken it yet.
	}
	s.network.close()
}

func (s *Server) newHTTPServer(identify func(*http.Request) (caller, error)) *http.Server {
	handler := func(w http.ResponseWriter, r *http.Request) {
		who, err := identify(r)
		switch {
		case err != nil:
			s.unauthenticatedLog.Warn("API request refused", zap.String("from", r.RemoteAddr), zap.Error(err))
			w.Header().Set("Connection", "close")
			refuse(w, err)
		case path.Clean("/"+r.URL.EscapedPath()) != r.URL.EscapedPath():
			// The mux would redirect, and a client that followed could change an object that it did not name.
			refuse(w, api.Invalid.Errorf("the path has an empty part, . or ..; give each name as one escaped part"))
		default:
			s.mux.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), callerKey{}, who)))
		}
	}
	return &http.Server{
		Handler: http.HandlerFunc(handler), ReadTimeout: clientTimeout, IdleTimeout: clientTimeout,
		MaxHeaderBytes: maxHeaderSize, ErrorLog: newConnectionLog(s.unauthenticatedLog), DisableGeneralOptionsHandler: true,
	}
}

func (s *Server) serve(server *http.Server, listener net.Listener) {
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		s.log.Error("stopped answering the API; the disks are still served", zap.Error(err))
	}
}

// register adds the routes, and handlers for unknown paths and methods. Those answer api.Unsupported, because a
// client would take api.NotFound to mean that an object is absent.
func (s *Server) register(routes []route) {
	methods := map[string][]string{}
	for _, route := range routes {
		s.mux.HandleFunc(route.method+" "+route.path, func(w http.ResponseWriter, r *http.Request) { s.handle(route, w, r) })
		methods[route.path] = append(methods[route.path], route.method)
	}
	for path, methods := range methods {
		allowed := strings.Join(slices.Sorted(slices.Values(methods)), ", ")
		s.mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Allow", allowed)
			writeJSON(w, http.StatusMethodNotAllowed, api.Unsupported.Errorf("this route does not take that method; use %s", allowed))
		})
	}
	s.mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) {
		writeJSON(w, http.StatusNotFound, api.Unsupported.Errorf("this server has no such route; see %s, or upgrade the server", documentPath))
	})
}

func (s *Server) handle(route route, w http.ResponseWriter, r *http.Request) {
	who := r.Context().Value(callerKey{}).(caller)
	var input, output any
	err := who.mayUse(route, r)
	if err == nil {
		input, err = route.read(w, r)
	}
	if err == nil {
		output, err = route.run(r, input)
	}
	if route.isChange() {
		s.audit(route, r, who, input, err)
	}
	route.answer(w, output, err)
}
