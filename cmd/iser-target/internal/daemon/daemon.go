// Package daemon lets a managed server be reloaded and watched, over its control socket and HTTP.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/controlsocket"
	"github.com/goiser/goiser/internal/manager"
	"github.com/goiser/goiser/target"
)

// Daemon is a running server, its control socket and its metrics.
type Daemon struct {
	manager *manager.Manager
	server  *target.Server
	log     *zap.Logger
	started time.Time
	http    []*http.Server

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
	d.serveHTTP(control, d.controlHandler())
	if metrics != nil {
		d.serveHTTP(metrics, d.metricsHandler(plan.Pprof))
		log.Info("serving metrics", zap.String("url", "http://"+metrics.Addr().String()+"/metrics"))
	}
	return d, nil
}

// httpPatience is how long a client of the control socket or the metrics may stay silent.
const httpPatience = 30 * time.Second

func (d *Daemon) serveHTTP(listener net.Listener, handler http.Handler) {
	server := &http.Server{Handler: handler, ReadHeaderTimeout: httpPatience, IdleTimeout: httpPatience, ErrorLog: zap.NewStdLog(d.log)}
	d.http = append(d.http, server)
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			d.log.Error("stopped answering HTTP; the disks are still served", zap.Error(err))
		}
	}()
}

// URLs returns one URL for each portal, transport and LUN.
func (d *Daemon) URLs() []string { return d.server.URLs() }

// Reload applies the configuration as it is now, and logs the outcome. A dry run leaves no trace in
// the log or the metrics.
func (d *Daemon) Reload(ctx context.Context, options manager.ReloadOptions) (manager.Report, error) {
	report, err := d.manager.Reload(ctx, options)
	if options.DryRun {
		if err != nil {
			err = fmt.Errorf("a reload would be refused: %w", err)
		}
		return report, err
	}
	d.reloadFailed.Store(err != nil)
	if err != nil {
		d.log.Error("reload refused, and nothing changed", zap.Error(err))
		return manager.Report{}, fmt.Errorf("nothing changed: %w", err)
	}
	d.log.Info("reloaded", zap.Strings("changes", report.Changes))
	return report, nil
}

// Stop asks the initiators to log out, waits for them until ctx ends, and flushes the disks.
func (d *Daemon) Stop(ctx context.Context) error {
	// The control socket goes first: once the state directory is free, its path is a successor's.
	for _, server := range d.http {
		server.Close()
	}
	return d.manager.Stop(ctx)
}
