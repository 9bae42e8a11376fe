// Package daemon runs a server as a plan says, and lets it be reloaded and watched.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/cmd/iser-target/internal/config"
	"github.com/goiser/goiser/target"
)

// Daemon is a running server, its disks, its control socket and its metrics.
type Daemon struct {
	load    func() (*config.Plan, error)
	first   *config.Plan // has the settings that last until the end
	log     *zap.Logger
	server  *target.Server
	started time.Time
	http    []*http.Server

	reloadFailed atomic.Bool

	mu    sync.Mutex // is held for a whole reload
	disks disks      // nil once stopped
}

// Report says what a reload did.
type Report struct {
	Changes  []string `json:"changes"`
	Warnings []string `json:"warnings"`
}

// Start serves a plan, and calls load for the next at each reload. If it fails, no disk has been
// created or resized.
func Start(plan *config.Plan, load func() (*config.Plan, error), log *zap.Logger) (_ *Daemon, err error) {
	d := &Daemon{load: load, first: plan, log: log, started: time.Now()}
	d.mu.Lock()
	defer d.mu.Unlock()

	var metrics net.Listener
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
	plan.Server.Logger = log
	change, err := prepare(nil, plan)
	if err != nil {
		return nil, err
	}
	if d.server, err = target.Start(change.serverConfig()); err != nil {
		return nil, change.abandon(err)
	}
	control, err := listenForControl(plan.Server.StateDir)
	if err != nil {
		return nil, change.abandon(errors.Join(err, d.server.Close()))
	}
	d.finish(change, nil)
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

// Reload applies the configuration as it is now: all of it or, with an error, nothing.
func (d *Daemon) Reload() (Report, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	report, err := d.reload()
	d.reloadFailed.Store(err != nil)
	if err != nil {
		d.log.Error("reload refused, and nothing changed", zap.Error(err))
		return Report{}, fmt.Errorf("nothing changed: %w", err)
	}
	d.log.Info("reloaded", zap.Strings("changes", report.Changes))
	return report, nil
}

func (d *Daemon) reload() (Report, error) {
	if d.disks == nil {
		return Report{}, errors.New("the server is stopping; start it again")
	}
	plan, err := d.load()
	if err != nil {
		return Report{}, err
	}
	if key := needsRestart(d.first, plan); key != "" {
		return Report{}, plan.Explain(config.Key{key}.Errorf("cannot change while the server runs; put it back, or restart"))
	}
	plan.Server.Logger = d.log
	change, err := prepare(d.disks, plan)
	if err != nil {
		return Report{}, err
	}
	changes, err := d.server.Reload(change.serverConfig())
	if err != nil {
		return Report{}, change.abandon(err)
	}
	return d.finish(change, changes), nil
}

func needsRestart(running, next *config.Plan) (key string) {
	switch {
	case next.Server.StateDir != running.Server.StateDir:
		return "state_dir"
	case next.Metrics != running.Metrics:
		return "metrics"
	case next.Pprof != running.Pprof:
		return "pprof"
	}
	return ""
}

// finish does what had to wait until the server had accepted a change.
func (d *Daemon) finish(change *change, changes []string) Report {
	d.disks = change.next
	if err := change.old.closeExcept(change.next); err != nil {
		change.warn(err)
	}
	if len(change.shrinking) > 0 {
		change.shrink()
		more, err := d.server.Reload(change.serverConfig())
		if err != nil {
			change.warn(err)
		}
		changes = append(changes, more...)
	}
	report := Report{Changes: changes}
	for _, warning := range change.warnings {
		d.log.Warn("check the configuration", zap.Error(warning))
		report.Warnings = append(report.Warnings, warning.Error())
	}
	return report
}

// Stop asks the initiators to log out, waits for them until ctx ends, and flushes the disks.
func (d *Daemon) Stop(ctx context.Context) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	// The control socket goes first: once the state directory is free, its path is a successor's.
	for _, server := range d.http {
		server.Close()
	}
	err := errors.Join(d.server.Shutdown(ctx), d.disks.closeExcept(nil))
	d.disks = nil
	return err
}
