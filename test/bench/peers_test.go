package bench

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/goiser/goiser/test/internal/rig"
)

// server is a running target.
type server struct {
	name, url string
	pid       int
	enter     []string // What to put before a client's command line for it to reach the target.
}

func (s server) run(b *testing.B, words ...string) string {
	b.Helper()
	words = append(s.enter[:len(s.enter):len(s.enter)], words...)
	return rig.Run(b, words[0], words[1:]...)
}

// client runs a load, and returns its I/Os per second.
type client func(*testing.B, server) float64

func lastNumber(b *testing.B, pattern, output string) float64 {
	b.Helper()
	matches := regexp.MustCompile(pattern).FindAllStringSubmatch(output, -1)
	if len(matches) == 0 {
		b.Fatalf("no figure in %q", output)
	}
	return number(b, matches[len(matches)-1][1])
}

func libiscsiReads(depth, size int) client {
	return func(b *testing.B, s server) float64 {
		return lastNumber(b, `iops average (\d+)`, s.run(b, "iscsi-perf", "-r",
			"-t", fmt.Sprint(runTime.Seconds()), "-m", strconv.Itoa(depth), "-b", strconv.Itoa(size/512), s.url))
	}
}

func qemuWrites(b *testing.B, s server) float64 {
	const count, stride = 60_000, 257 * 4096
	return count / lastNumber(b, `in ([\d.]+) seconds`, s.run(b, "qemu-img", "bench", "-w", "-f", "raw", "-t", "none",
		"-c", strconv.Itoa(count), "-d", "32", "-s", "4096", "-S", strconv.Itoa(stride), "--pattern=165", s.url))
}

func ourReads(scheme string) client {
	return func(b *testing.B, s server) float64 {
		var report struct{ IOPS float64 }
		rig.Check(b, json.Unmarshal([]byte(s.run(b, "iser-init", "bench", strings.Replace(s.url, "iscsi", scheme, 1),
			"--rw", "randread", "--bs", "4k", "--depth", "32", "--time", runTime.String(), "--json")), &report))
		return report.IOPS
	}
}

// load is one row of the comparison. It has separate settings for the peers where theirs differ from ours.
type load struct {
	name, title  string
	ours, theirs client
	hasFloor     bool
}

// BenchmarkPeers runs each load on iser-target, tgt and gotgt in turn. Every ratio is the median of
// the rounds' own ratios.
func BenchmarkPeers(b *testing.B) {
	disk := image(b)
	ours, tgt, gotgt := serve(b, disk), rig.ServeTGT(b, image(b)), rig.ServeGotgt(b, image(b))
	servers := []server{
		{name: "goiser", url: ours.URL("iscsi"), pid: ours.PID()},
		{name: "tgt", url: tgt.URL, pid: tgt.PID()},
		{name: "gotgt", url: gotgt.URL, pid: gotgt.PID(), enter: gotgt.Inside},
	}
	reads := libiscsiReads(32, 4096)
	var groups []barGroup
	for _, l := range []load{
		{"read-4k", "4k reads, depth 32, libiscsi", reads, reads, false},
		{"write-4k", "4k writes, depth 32, QEMU", qemuWrites, qemuWrites, false},
		{"read-4k-depth-1", "4k reads, depth 1, libiscsi", libiscsiReads(1, 4096), libiscsiReads(1, 4096), false},
		{"read-256k", "256k reads, depth 8, libiscsi", libiscsiReads(8, 256<<10), libiscsiReads(8, 256<<10), false},
		{"both-iscsi", "4k reads, iser-init on iscsi", ourReads("iscsi"), reads, true},
		{"both-iser+tcp", "4k reads, iser-init on iser+tcp", ourReads("iser+tcp"), reads, true},
	} {
		b.Run(l.name, func(b *testing.B) { groups = append(groups, l.compare(b, servers, disk)) })
	}
	if *chart != "" {
		rig.Check(b, os.WriteFile(*chart, drawChart(groups), 0o644))
	}
}

func (l load) compare(b *testing.B, servers []server, disk string) barGroup {
	results := map[string][]result{}
	for range *rounds {
		for i, s := range servers {
			run := l.theirs
			if i == 0 {
				run = l.ours
			}
			results[s.name] = append(results[s.name], measure(b, s.pid, func() float64 { return run(b, s) }))
		}
		if l.hasFloor {
			results["floor"] = append(results["floor"], floor(b, disk))
		}
	}
	ratio := func(of, to string) float64 {
		return median(func(i int) float64 { return results[of][i].iops / results[to][i].iops })
	}
	ours := results["goiser"]
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(func(i int) float64 { return ours[i].iops }), "IOPS")
	b.ReportMetric(ratio("goiser", "tgt"), "x-tgt")
	b.ReportMetric(ratio("goiser", "gotgt"), "x-gotgt")
	b.ReportMetric(median(func(i int) float64 { return ours[i].cpu / results["tgt"][i].cpu }), "x-tgt-CPU")
	if l.hasFloor {
		b.ReportMetric(ratio("goiser", "floor"), "x-floor")
	}
	group := barGroup{title: l.title}
	for _, s := range servers {
		group.bars = append(group.bars, bar{s.name, ratio(s.name, "tgt")})
	}
	return group
}
