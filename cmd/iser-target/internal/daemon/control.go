package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/manager"
	"github.com/goiser/goiser/target"
)

// The control socket speaks HTTP. It has a folder of its own, which only the owner may enter.
const (
	controlDir  = "control"
	statusRoute = "/v1/status"
	reloadRoute = "/v1/reload"
	// A dry run has its own route, because an older server would ignore a parameter and reload.
	previewRoute = "/v1/reload/preview"
	// forceParameter is "true" in the query of a forced reload or dry run.
	forceParameter = "force"
)

// Status is a snapshot of a running server.
type Status struct {
	Version string    `json:"version"`
	PID     int       `json:"pid"`
	Started time.Time `json:"started"`
	URLs    []string  `json:"urls"`
	target.Status
}

// socketIn names the socket through its open folder, as an address holds only 107 bytes.
func socketIn(dir *os.File) string { return fmt.Sprintf("/proc/self/fd/%d/socket", dir.Fd()) }

// controlListener keeps open the folder through which its socket is removed.
type controlListener struct {
	net.Listener
	dir *os.File
}

func (l controlListener) Close() error { return errors.Join(l.Listener.Close(), l.dir.Close()) }

// listenForControl needs the state directory to be locked: it replaces any socket there.
func listenForControl(stateDir string) (net.Listener, error) {
	path := filepath.Join(stateDir, controlDir)
	fail := func(err error) (net.Listener, error) {
		return nil, fmt.Errorf("cannot make the control socket in %q: %w; choose another state directory", path, err)
	}
	if err := errors.Join(os.MkdirAll(path, 0o700), os.Chmod(path, 0o700)); err != nil {
		return fail(err)
	}
	dir, err := os.Open(path)
	if err != nil {
		return fail(err)
	}
	os.Remove(socketIn(dir))
	listener, err := net.Listen("unix", socketIn(dir))
	if err != nil {
		dir.Close()
		return fail(err)
	}
	return controlListener{listener, dir}, nil
}

func (d *Daemon) controlHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+statusRoute, func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(Status{cli.Version(), os.Getpid(), d.started, d.server.URLs(), d.manager.Status()})
	})
	reload := func(w http.ResponseWriter, r *http.Request) {
		options := manager.ReloadOptions{Force: r.URL.Query().Get(forceParameter) == "true", DryRun: r.URL.Path == previewRoute}
		report, err := d.Reload(r.Context(), options)
		if err != nil {
			http.Error(w, err.Error(), http.StatusConflict)
			return
		}
		_ = json.NewEncoder(w).Encode(report)
	}
	mux.HandleFunc("POST "+reloadRoute, reload)
	mux.HandleFunc("POST "+previewRoute, reload)
	return mux
}

// AskStatus returns the status of the server that holds a state directory.
func AskStatus(ctx context.Context, stateDir string) (status Status, err error) {
	ctx, cancel := context.WithTimeout(ctx, httpPatience)
	defer cancel()
	err = ask(ctx, stateDir, http.MethodGet, statusRoute, &status)
	return status, err
}

// AskReload makes the server that holds a state directory reload.
func AskReload(ctx context.Context, stateDir string, options manager.ReloadOptions) (report manager.Report, err error) {
	route := reloadRoute
	if options.DryRun {
		route = previewRoute
	}
	if options.Force {
		route += "?" + forceParameter + "=true"
	}
	err = ask(ctx, stateDir, http.MethodPost, route, &report)
	return report, err
}

func ask(ctx context.Context, stateDir, method, route string, answer any) error {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		dir, err := os.Open(filepath.Join(stateDir, controlDir))
		if err != nil {
			return nil, err
		}
		defer dir.Close()
		return new(net.Dialer).DialContext(ctx, "unix", socketIn(dir))
	}
	request, err := http.NewRequestWithContext(ctx, method, "http://iser-target"+route, nil)
	if err != nil {
		return err
	}
	response, err := (&http.Transport{DialContext: dial, DisableKeepAlives: true}).RoundTrip(request)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return fmt.Errorf("no server is running with the state directory %q; start one, or give its --state-dir or --config", stateDir)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("the server with the state directory %q is another user's; run this as that user", stateDir)
	case err != nil:
		return fmt.Errorf("the server did not answer: %w; see its log", err)
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusNotFound {
		return errors.New("the running server is older than this program, and cannot do that; restart it")
	}
	if response.StatusCode != http.StatusOK {
		refusal, _ := io.ReadAll(response.Body)
		return errors.New(strings.TrimSpace(string(refusal)))
	}
	return json.NewDecoder(response.Body).Decode(answer)
}
