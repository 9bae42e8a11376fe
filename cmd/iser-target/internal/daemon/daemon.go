// Package daemon runs iser-target's server with its management API and its metrics. [Run] serves until the program
// is told to stop, and reloads the configuration on SIGHUP.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/apiserver"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/controlsocket"
	"github.com/goiser/goiser/internal/manager"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

// Daemon is a running server, its API and its metrics.
type Daemon struct {
	manager *manager.Manager
	server  *target.Server
	log     *zap.Logger
	started time.Time
	api     *apiserver.Server
	metrics *http.Server // It is nil unless the plan asks for metrics.

	reloadFailed atomic.Bool
}

// Start serves the plan that load returns, and calls it again at each reload. If it fails, no disk
// has been created or resized.
func Start(ctx context.Context, load manager.Loader, log *zap.Logger) (_ *Daemon, err error) {
	d := &Daemon{manager: manager.New(load, log), log: log, started: time.Now()}
	plan, err := d.manager.Load(ctx)
	if err != nil {
		return nil, err
	}
	var metrics, control net.Listener
	if plan.Metrics != "" {
		if metrics, err = net.Listen("tcp", plan.Metrics); err != nil {
			return nil, plan.Explain(config.Key{"metrics"}.Errorf("%w; choose another address", err))
		}
		defer func() {
			if err != nil {
				metrics.Close()
			}
		}()
	}
	err = d.manager.Start(ctx, plan, func() (err error) {
		control, err = controlsocket.Listen(plan.Server.StateDir)
		return err
	})
	if err != nil {
		return nil, err
	}
	d.server = d.manager.Server()
	d.api = apiserver.New(apiserver.Backend{
		Inventory: d.manager.Inventory(), Sessions: d.Sessions, EndSession: d.server.EndSession, Status: d.status, Reload: d.Reload,
	}, log)
	d.api.Configure(plan.API) // It logs its faults, which leave the disks served.
	d.api.ServeControl(control)
	if metrics != nil {
		d.serveMetrics(metrics, plan.Pprof)
	}
	return d, nil
}

// metricsTimeout is how long a client of the metrics may stay silent.
const metricsTimeout = 30 * time.Second

func (d *Daemon) serveMetrics(listener net.Listener, withProfiles bool) {
	d.metrics = &http.Server{
		Handler: d.metricsHandler(withProfiles), ReadHeaderTimeout: metricsTimeout, IdleTimeout: metricsTimeout, ErrorLog: zap.NewStdLog(d.log),
	}
	go func() {
		if err := d.metrics.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			d.log.Error("stopped answering HTTP; the disks are still served", zap.Error(err))
		}
	}()
	d.log.Info("serving metrics", zap.String("url", "http://"+listener.Addr().String()+"/metrics"))
}

func (d *Daemon) status() apiserver.Status {
	return apiserver.Status{Version: cli.Version(), PID: os.Getpid(), Started: d.started, URLs: d.server.URLs(), Status: d.manager.Status()}
}

// URLs returns one URL for each portal, transport and LUN of the configuration. A server that has only
// pools returns those of its target instead, without a LUN, since each host has its own numbers.
func (d *Daemon) URLs() []string {
	urls := d.server.URLs()
	if len(urls) == 0 {
		for _, url := range d.server.ExportURLs(0) {
			urls = append(urls, strings.TrimSuffix(url, "/0"))
		}
	}
	return urls
}

// Reload applies the configuration as it is now, and logs the outcome. A dry run leaves no trace in
// the log or the metrics.
func (d *Daemon) Reload(ctx context.Context, options api.ReloadOptions) (api.ReloadReport, error) {
	var ofAPI api.ReloadReport
	applied, err := d.manager.Reload(ctx, manager.ReloadOptions{Force: options.Force, DryRun: options.DryRun, Accepted: func(plan *config.Plan) {
		if options.DryRun {
			ofAPI.Changes = d.api.Preview(plan.API)
		} else {
			ofAPI = d.api.Configure(plan.API)
		}
	}})
	if !options.DryRun {
		d.reloadFailed.Store(err != nil)
	}
	switch {
	case err != nil && options.DryRun:
		return api.ReloadReport{}, fmt.Errorf("a reload would be refused: %w", err)
	case err != nil:
		d.log.Error("reload refused, and nothing changed", zap.Error(err))
		return api.ReloadReport{}, fmt.Errorf("nothing changed: %w", err)
	}
	report := api.ReloadReport{
		Changes:  append(append([]string{}, applied.Changes...), ofAPI.Changes...),
		Warnings: append(append([]string{}, applied.Warnings...), ofAPI.Warnings...),
	}
	if !options.DryRun {
		d.log.Info("reloaded", zap.Strings("changes", report.Changes))
	}
	return report, nil
}

// Stop asks the initiators to log out, waits for them until ctx ends, and flushes the disks.
func (d *Daemon) Stop(ctx context.Context) error {
	// Close the control socket first. Once the state directory is unlocked, a new server may create its own socket
	// at that path.
	d.api.Close()
	if d.metrics != nil {
		d.metrics.Close()
	}
	return d.manager.Stop(ctx)
}
