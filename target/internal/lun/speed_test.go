package lun

import (
	"testing"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/backend"
)

const depth = 32

// turns returns a function that runs one batch of commands to completion.
func turns(t testing.TB, b backend.Backend, write bool, blocks uint32) func() {
	h := connect(t, "a", newDisk(t, Config{Queue: queueOf(t, b)}))
	commands := make([]Command, depth)
	for i := range commands {
		c, lba := &commands[i], uint64(i)*4000
		c.Data = make([]byte, blocks*512)
		c.CDB = scsi.Read(lba, blocks)
		if write {
			c.CDB, c.OfferedOut = scsi.Write(lba, blocks, false), len(c.Data)
		}
	}
	return func() {
		away := 0
		for i := range commands {
			if c := &commands[i]; !h.Admit(c) && !h.Start(c) {
				away++
			}
		}
		for away > 0 {
			h.turn() // If the watchdog ends a turn early, the next one runs the commands that are left.
			done, _ := h.Collect()
			away -= len(done)
			if len(done) == 0 {
				h.sleep(nil)
			}
		}
		for i := range commands {
			if commands[i].Status != scsi.StatusGood {
				t.Fatal(outcome(&commands[i]))
			}
		}
	}
}

func TestReadsAndWritesAllocateNothing(t *testing.T) {
	for name, b := range map[string]backend.Backend{"inline": newMemory(t), "workers": plain(newMemory(t)), "file": newFile(t)} {
		for _, write := range []bool{true, false} {
			if n := testing.AllocsPerRun(500, turns(t, b, write, 8)); n != 0 {
				t.Errorf("%s, write %v: %v allocations for each %d commands", name, write, n, depth)
			}
		}
	}
}

func BenchmarkCommand(b *testing.B) {
	for _, c := range []struct {
		name    string
		backend backend.Backend
		write   bool
		blocks  uint32
	}{
		{"inline/read", backend.NewNull(diskSize), false, 1},
		{"inline/write", backend.NewNull(diskSize), true, 1},
		{"workers/read", plain(backend.NewNull(diskSize)), false, 1},
		{"workers/write", plain(backend.NewNull(diskSize)), true, 1},
		{"file/write4k", newFile(b), true, 8},
		{"file/read4k", newFile(b), false, 8},
	} {
		b.Run(c.name, func(b *testing.B) {
			turn := turns(b, c.backend, c.write, c.blocks)
			for b.Loop() {
				turn()
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*depth), "ns/command")
		})
	}
}
