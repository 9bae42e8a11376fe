package daemon

import (
	"context"
	"encoding/json"
	"net/http"
	"os"
	"time"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/manager"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

const (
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
	err = api.Local(stateDir).Status(ctx, &status)
	return status, err
}
