package daemon

import (
	"context"
	"fmt"
	"net/http"
	"net/http/pprof"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

// poolTimeout is how long a scrape waits for the pools to give their sizes. It then takes the last known ones.
const poolTimeout = 2 * time.Second

func (d *Daemon) metricsHandler(withProfiles bool) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{d}, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", d.health)
	if withProfiles {
		mux.HandleFunc("GET /debug/pprof/", pprof.Index)
		mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
		mux.HandleFunc("GET /debug/pprof/trace", pprof.Trace)
	}
	return mux
}

func (d *Daemon) health(w http.ResponseWriter, _ *http.Request) {
	var faults strings.Builder
	status := d.manager.Status()
	for _, portal := range status.Portals {
		if !portal.Up {
			fmt.Fprintf(&faults, "portal %s is down: %s\n", cli.Printable(portal.Address), cli.Printable(portal.Reason))
		}
	}
	for _, disk := range status.Disks {
		if !disk.Ready {
			fmt.Fprintf(&faults, "%s LUN %d is not ready: %s: %s\n", cli.Printable(disk.Target), disk.LUN, disk.Health, cli.Printable(disk.Reason))
		}
	}
	for _, disk := range status.AddedDisks {
		if !disk.Ready {
			fmt.Fprintf(&faults, "disk %s is not ready: %s: %s\n", cli.Printable(disk.Name), disk.Health, cli.Printable(disk.Reason))
		}
	}
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	if faults.Len() == 0 {
		fmt.Fprintln(w, "ok")
		return
	}
	w.WriteHeader(http.StatusServiceUnavailable)
	fmt.Fprint(w, faults.String())
}

// collector turns the server's status into metrics at each scrape. No label's value comes from an initiator, so an
// initiator cannot create new series.
type collector struct{ *Daemon }

// Describe sends no descriptions, which tells the registry to accept whatever Collect sends.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	status, out := c.server.Status(), sink(metrics)
	out.gauge("build_info", "The program's version.", 1, prometheus.Labels{"version": cli.Version()})
	out.gauge("last_reload_successful", "Whether the last reload, if any, was applied.", count(!c.reloadFailed.Load()), nil)
	out.gauge("connections", "Connections, logged in or not.", float64(status.Connections), nil)
	out.gauge("lent_buffer_bytes", "Shared data buffers that sessions hold.", float64(status.BuffersLent), nil)
	out.counter("rdma_errors_total", "Connections ended by an RDMA error.", status.RDMAErrors, nil)
	for reason, n := range status.LoginFailures {
		out.counter("login_failures_total", "Logins that failed.", n, prometheus.Labels{"reason": reason})
	}
	down := slices.DeleteFunc(status.Portals, func(p target.PortalStatus) bool { return p.Up })
	out.gauge("portals_down", "Portals that cannot serve all that they must.", float64(len(down)), nil)
	out.sessions(status)
	for _, disk := range status.Disks {
		out.disk(disk, diskLabels(disk.Target, disk.LUN, ""))
	}
	for _, disk := range status.AddedDisks {
		out.disk(disk, diskLabels(disk.Target, 0, disk.Name))
	}
	for _, traffic := range status.Traffic {
		out.traffic(traffic)
	}
	for _, host := range status.Hosts {
		if host.Configured {
			out.host(host)
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), poolTimeout)
	defer cancel()
	// A pool reports its faults in its warning, and the other metrics must still be served.
	pools, _ := c.manager.Inventory().Pools(ctx)
	for _, pool := range pools {
		out.pool(pool)
	}
}

// diskLabels identifies a disk of the configuration by its LUN. It identifies a pool's disk by name, because that
// disk has a LUN for each host.
func diskLabels(targetName string, lun uint16, exported string) prometheus.Labels {
	if exported != "" {
		return prometheus.Labels{"target": targetName, "disk": exported}
	}
	return prometheus.Labels{"target": targetName, "lun": strconv.Itoa(int(lun))}
}

func count(truth bool) float64 {
	if truth {
		return 1
	}
	return 0
}

type sink chan<- prometheus.Metric

func describe(name, help string, labels prometheus.Labels) *prometheus.Desc {
	return prometheus.NewDesc("iser_target_"+name, help, nil, labels)
}

func (s sink) gauge(name, help string, value float64, labels prometheus.Labels) {
	s <- prometheus.MustNewConstMetric(describe(name, help, labels), prometheus.GaugeValue, value)
}

func (s sink) counter(name, help string, value uint64, labels prometheus.Labels) {
	s <- prometheus.MustNewConstMetric(describe(name, help, labels), prometheus.CounterValue, float64(value))
}

func (s sink) sessions(status target.Status) {
	type route struct {
		target    string
		transport target.Transport
	}
	sessions, inFlight := make(map[route]int), make(map[route]int)
	for _, disk := range slices.Concat(status.Disks, status.AddedDisks) { // An alert on zero needs the series to exist.
		for _, transport := range []target.Transport{target.TCP, target.ISER, target.ISERTCP} {
			sessions[route{disk.Target, transport}] = 0
		}
	}
	for _, session := range status.Sessions {
		sessions[route{session.Target, session.Transport}]++
		inFlight[route{session.Target, session.Transport}] += session.InFlight
	}
	for r, n := range sessions {
		labels := prometheus.Labels{"target": r.target, "transport": string(r.transport)}
		s.gauge("sessions", "Sessions that are logged in.", float64(n), labels)
		s.gauge("commands_in_flight", "Commands that await their answer.", float64(inFlight[r]), labels)
	}
}

func (s sink) disk(disk target.DiskStatus, labels prometheus.Labels) {
	s.gauge("disk_size_bytes", "The disk's capacity.", float64(disk.Size), labels)
	s.gauge("disk_ready", "Whether the disk's health is ready.", count(disk.Ready), labels)
	s.limit("disk_", disk.Limit, labels)
	for _, health := range []target.Health{target.HealthReady, target.HealthStalled, target.HealthFailed, target.HealthMissing} {
		labels["health"] = string(health)
		s.gauge("disk_health", "Whether the disk has this health.", count(disk.Health == health), labels)
	}
}

// limit sends a series only for a limit that is set.
func (s sink) limit(prefix string, limit target.Limit, labels prometheus.Labels) {
	if limit.IOPS > 0 {
		s.gauge(prefix+"limit_iops", "The limit on commands a second.", float64(limit.IOPS), labels)
	}
	if limit.Bandwidth > 0 {
		s.gauge(prefix+"limit_bytes_per_second", "The limit on bandwidth.", float64(limit.Bandwidth), labels)
	}
}

func (s sink) traffic(t target.Traffic) {
	labels := diskLabels(t.Target, t.LUN, t.Exported)
	labels["transport"] = string(t.Transport)
	s.commands("", target.HostTraffic{
		Operation: t.Operation, Commands: t.Commands, Bytes: t.Bytes, Errors: t.Errors, Throttled: t.Throttled, Latency: t.Latency,
	}, labels)
}

func (s sink) host(host target.HostStatus) {
	labels := prometheus.Labels{"host": host.Name}
	s.gauge("host_sessions", "The host's sessions.", float64(host.Sessions), labels)
	s.gauge("host_commands_in_flight", "The host's commands that await their answer.", float64(host.InFlight), labels)
	s.limit("host_", host.Limit, labels)
	for _, traffic := range host.Traffic {
		s.commands("host_", traffic, labels)
	}
}

// commands sends the counters of one operation. It modifies labels.
func (s sink) commands(prefix string, t target.HostTraffic, labels prometheus.Labels) {
	labels["operation"] = t.Operation
	s.counter(prefix+"commands_total", "Commands answered.", t.Commands, labels)
	s.counter(prefix+"command_errors_total", "Commands not answered GOOD, unit attentions included.", t.Errors, labels)
	s.counter(prefix+"throttled_commands_total", "Commands that a limit has made wait.", t.Throttled, labels)
	s.counter(prefix+"transferred_bytes_total", "Data moved by commands.", t.Bytes, labels)
	buckets := make(map[float64]uint64)
	for _, bucket := range t.Latency.Buckets {
		buckets[bucket.UpTo.Seconds()] = bucket.Samples
	}
	duration := describe(prefix+"command_duration_seconds", "Time from arrival to answer, of a sample of commands.", labels)
	s <- prometheus.MustNewConstHistogram(duration, t.Latency.Samples, t.Latency.Sum.Seconds(), buckets)
}

func (s sink) pool(pool api.Pool) {
	labels := prometheus.Labels{"pool": pool.Name}
	s.gauge("pool_warning", "Whether the pool is nearly full, or cannot be used.", count(pool.Warning != ""), labels)
	s.gauge("pool_provisioned_bytes", "The sum of the sizes of the pool's disks.", float64(pool.Provisioned), labels)
	if pool.Allocated > 0 || pool.Free > 0 { // Otherwise it has never been measured, and is not known to be full.
		s.gauge("pool_allocated_bytes", "The space in use in the pool's filesystem or Ceph pool.", float64(pool.Allocated), labels)
		s.gauge("pool_free_bytes", "The space left in the pool's filesystem or Ceph pool.", float64(pool.Free), labels)
	}
}
