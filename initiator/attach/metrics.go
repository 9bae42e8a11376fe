package attach

import (
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/zap"

	"github.com/goiser/goiser/initiator"
)

// Columns of a disk's stat file in sysfs. The kernel counts the traffic, so the server need not.
const (
	statRequests, statSectors, statMilliseconds = 0, 2, 3 // From the start of an operation's group.

	statReads, statWrites, statInFlight, statDiscards = 0, 4, 8, 11
	statFlushes, statFlushMilliseconds, statColumns   = 15, 16, 17

	statSectorSize = 512
)

type diskStat [statColumns]float64

func readDiskStat(device string) (stat diskStat) {
	text, _ := os.ReadFile("/sys/block/" + filepath.Base(device) + "/stat")
	for i, field := range strings.Fields(string(text)) {
		if i < len(stat) {
			stat[i], _ = strconv.ParseFloat(field, 64)
		}
	}
	return stat
}

// startMetrics serves until the listener is closed.
func (s *server) startMetrics(listener net.Listener) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{s, readDiskStat(s.device.Path())}, collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{DisableCompression: true, MaxRequestsInFlight: 4}))
	web := http.Server{Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: 10 * time.Second, ErrorLog: zap.NewStdLog(s.logger)}
	go func() { _ = web.Serve(listener) }()
}

type collector struct {
	*server
	before diskStat // A loop device keeps the counts of its earlier users.
}

// Describe sends no descriptions, which makes this an unchecked collector that may collect any metric.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	status := c.status()
	put := func(name, help string, value float64, pairs ...string) {
		labels := prometheus.Labels{"name": status.Name, "target": status.Target, "lun": strconv.Itoa(status.LUN)}
		for i := 0; i < len(pairs); i += 2 {
			labels[pairs[i]] = pairs[i+1]
		}
		kind := prometheus.GaugeValue
		if strings.HasSuffix(name, "_total") {
			kind = prometheus.CounterValue
		}
		metrics <- prometheus.MustNewConstMetric(prometheus.NewDesc("iser_attach_"+name, help, nil, labels), kind, value)
	}

	put("info", "The device and its front end.", 1, "device", status.Device, "frontend", string(status.Frontend))
	put("size_bytes", "The device's capacity.", float64(status.Size))
	put("failed_requests_total", "Requests that ended in an I/O error.", float64(c.device.Failures()))
	for _, p := range status.PathsByURL() {
		labels := []string{"url", p.URL, "transport", string(p.Transport)}
		var up float64
		if p.State == initiator.PathActive || p.State == initiator.PathNonOptimized || p.State == initiator.PathStandby {
			up = 1
		}
		put("path_up", "Whether the path can carry I/O.", up, labels...)
		put("path_reconnects_total", "Logins after the first.", float64(p.Reconnects), labels...)
	}
	var retries, timeouts int64
	for _, q := range c.device.Queues() {
		stats := q.Stats()
		retries, timeouts = retries+stats.Retries, timeouts+stats.Timeouts
	}
	put("command_retries_total", "Commands that were sent again.", float64(retries))
	put("command_timeouts_total", "Commands that took too long, and were aborted.", float64(timeouts))

	stat := readDiskStat(status.Device)
	put("requests_in_flight", "Requests that wait for the disk.", stat[statInFlight])
	for i := range stat {
		stat[i] = max(0, stat[i]-c.before[i])
	}
	traffic := func(operation string, requests, milliseconds float64) {
		put("requests_total", "Requests that have finished.", requests, "operation", operation)
		put("request_seconds_total", "The sum of their durations.", milliseconds/1000, "operation", operation)
	}
	for operation, group := range map[string]int{"read": statReads, "write": statWrites, "discard": statDiscards} {
		traffic(operation, stat[group+statRequests], stat[group+statMilliseconds])
		put("bytes_total", "Bytes that requests have covered.", stat[group+statSectors]*statSectorSize, "operation", operation)
	}
	traffic("flush", stat[statFlushes], stat[statFlushMilliseconds])
}
