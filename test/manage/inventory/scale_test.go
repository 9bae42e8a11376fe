package inventory

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target/api"
	"github.com/goiser/goiser/test/internal/rig"
)

const disksPerHost = 20

// populate adds disks, and a host for each disksPerHost of them. It exports the first hosts' disks to them, as
// far as the limit on open files allows, and returns how many those are.
func (s *testServer) populate(disks int) (exported int) {
	const filesPerDisk, spareFiles = 2, 1000
	var limit unix.Rlimit
	rig.Check(s.t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	exported = int(min(uint64(disks), max(limit.Cur/2, limit.Cur-min(limit.Cur, spareFiles))/filesPerDisk))
	for i := range disks {
		disk, host := fmt.Sprint("disk", i), fmt.Sprint("host", i/disksPerHost)
		must(s.CreateDisk(s.ctx, api.NewDisk{Name: disk, Size: 4 * mib}))
		must(s.AddHost(s.ctx, hostNamed(host)))
		if i < exported {
			must(s.AddExport(s.ctx, api.NewExport{Disk: disk, Host: host}))
		}
	}
	return exported
}

// allocatedBy returns the bytes that work allocates. Unlike time, that is the same on every machine.
func allocatedBy(work func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	work()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

// It is not parallel, because it counts all that the process allocates.
func TestChangeCostsTheSameWithMoreDisks(t *testing.T) {
	const few, factor = 40, 10
	measure := func(disks int) (changes, start uint64) {
		s := newTestServer(t)
		defer func() { s.stop() }()
		s.populate(disks)
		must(s.AddHost(s.ctx, hostNamed("backup")))
		for i := range disks { // One host has them all.
			must(s.AddExport(s.ctx, api.NewExport{Disk: fmt.Sprint("disk", i), Host: "backup", ReadOnly: true}))
		}
		s.stop()
		start = allocatedBy(s.start)
		rig.Eventually(t, "all disks are served", func() bool {
			return !slices.ContainsFunc(must(s.Disks(s.ctx)), func(d api.Disk) bool { return d.Health != "ready" })
		})
		return allocatedBy(func() {
			for _, step := range slices.Repeat(lifeCycle, 3) {
				rig.Check(t, step.do(s))
			}
		}), start
	}
	fewChanges, fewStart := measure(few)
	manyChanges, manyStart := measure(few * factor)
	if manyChanges > fewChanges+fewChanges/4 || manyStart > fewStart*(factor+2) {
		t.Errorf("with %d times the disks, changes take %d bytes in place of %d, and a start %d in place of %d", factor, manyChanges, fewChanges, manyStart, fewStart)
	}
}

// The URLs of a wildcard portal need the machine's addresses, which a list must not read again for each export. It
// is not parallel, because it counts all that the process allocates.
func TestListsAskForTheURLsOnce(t *testing.T) {
	s := newTestServer(t)
	exports := s.populate(200)
	askingForEach := allocatedBy(func() {
		for range exports {
			s.server.ExportURLs(0)
		}
	})
	for name, list := range map[string]func(){
		"disks": func() { must(s.Disks(s.ctx)) }, "hosts": func() { must(s.Hosts(s.ctx)) }, "exports": func() { must(s.Exports(s.ctx)) },
	} {
		if got := allocatedBy(list); got > askingForEach/2 {
			t.Errorf("the list of %s takes %d bytes, and asking for each export's URLs takes %d", name, got, askingForEach)
		}
	}
	for _, e := range must(s.Exports(s.ctx)) {
		if want := s.server.ExportURLs(e.LUN); !slices.Equal(e.URLs, want) {
			t.Fatalf("the URLs are %q, want %q", e.URLs, want)
		}
	}
}

// The changes concern the host that does the I/O too, so its sessions follow each of those.
func TestVerifiedIOGoesOnThroughAThousandChanges(t *testing.T) {
	t.Parallel()
	s := newTestServer(t)
	s.populate(2 * disksPerHost)
	var loads []*rig.Load
	for transport, e := range []api.Export{s.provide("own", "h"), s.provide("disk0", "host0")} {
		disk := rig.Dial(t, e.URLs[transport], initiator.Options{InitiatorName: initiatorOf(e.Host)})
		loads = append(loads, rig.StartLoad(t, disk, 2, 4096, 65536))
	}
	sessions := s.server.Status().Sessions
	steps := lifeCycle[1 : len(lifeCycle)-1] // The host stays.
	for changes := 0; changes < 1000; changes += len(steps) {
		for _, step := range steps {
			rig.Check(t, step.do(s))
		}
		for _, load := range loads {
			load.Advance(t, 1)
		}
	}
	for i, load := range loads {
		load.Stop(t)
		if now := s.server.Status().Sessions; len(now) != len(sessions) || now[i].ID != sessions[i].ID {
			t.Errorf("the sessions were %+v, and are %+v", sessions, now)
		}
	}
}

func cpuTime(t testing.TB) time.Duration {
	var usage unix.Rusage
	rig.Check(t, unix.Getrusage(unix.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// BenchmarkChanges gives the median time of each kind of change, and the time of a start. The pools
// and the state directory are on XFS, in memory. It needs root.
func BenchmarkChanges(b *testing.B) {
	const rounds = 100
	for _, disks := range []int{100, 1000, 10_000} {
		b.Run(fmt.Sprint(disks, "-disks"), func(b *testing.B) {
			s := testServerOnXFS(b)
			exported := s.populate(disks)
			s.stop()
			began, used := time.Now(), cpuTime(b)
			s.start()
			start, startCPU, times := time.Since(began), cpuTime(b)-used, map[string][]time.Duration{}
			for b.Loop() {
				for _, step := range slices.Repeat(lifeCycle, rounds) {
					began := time.Now()
					rig.Check(b, step.do(s))
					times[step.name] = append(times[step.name], time.Since(began))
				}
			}
			b.ReportMetric(float64(exported), "exported")
			b.ReportMetric(start.Seconds()*1e3, "ms/start")
			b.ReportMetric(startCPU.Seconds()*1e3, "cpu-ms/start")
			for name, all := range times {
				slices.Sort(all)
				b.ReportMetric(float64(all[len(all)/2].Microseconds()), "µs/"+strings.ReplaceAll(name, " ", "-"))
			}
		})
	}
}
