package bench

import (
	"slices"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
)

func TestLedgerCatchesStaleAndMisplacedData(t *testing.T) {
	l := newLedger(2)
	write := func(block int64) []byte {
		r := &initiator.Request{Op: initiator.OpWrite, Data: make([]byte, 512)}
		l.end(l.begin(block, r), r)
		return r.Data
	}
	stale, fresh, neighbour := write(0), write(0), write(1)
	for name, data := range map[string][]byte{"stale": stale, "fresh": fresh, "neighbour": neighbour, "zeros": make([]byte, 512)} {
		r := &initiator.Request{Op: initiator.OpRead, Data: data}
		if compared, same := l.end(l.begin(0, r), r); !compared || same != (name == "fresh") {
			t.Errorf("%s: compared %v, same %v", name, compared, same)
		}
	}
}

func TestBucketsHoldEveryIO(t *testing.T) {
	tally := newTally(false)
	for _, ns := range []int64{500, 1500, 1900, 9000} {
		_ = tally.latency.RecordValue(ns)
	}
	want := []Bucket{{1, 1}, {2, 2}, {4, 0}, {8, 0}, {16, 1}}
	if got := buckets(tally.latency); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

// TestBenchAllocatesNothingPerIO counts for the whole process, the target included.
func TestBenchAllocatesNothingPerIO(t *testing.T) {
	const size, ios = 1 << 40, 1000
	server, err := target.Start(target.Config{
		Portals: []target.Portal{{Address: "127.0.0.1:0", Transports: []target.Transport{target.TCP}}},
		Targets: []target.Target{{Name: "iqn.2026-01.test.lab:disk", Disks: []target.Disk{{Backend: backend.NewNull(size)}}}},
	})
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()
	disk, err := initiator.OpenQueue(t.Context(), server.URLs()[0], 0, initiator.Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer disk.Close()

	j := &thread{tally: newTally(true), depth: 32}
	j.jobs = append(j.jobs, newJob(disk, workload{random: true, readPercent: 50, size: 4096, depth: j.depth, blocks: 1024}, &j.tally, 0, false))
	allocations := testing.AllocsPerRun(1, func() {
		for j.reads, j.writes = 0, 0; j.reads+j.writes < ios && err == nil; {
			err = j.run(t.Context(), time.Now(), 10*time.Millisecond)
		}
	})
	if err != nil || allocations > ios/10 {
		t.Errorf("%v allocations in %d I/Os, %v", allocations, ios, err)
	}
}
