package rig

import (
	"bytes"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/goiser/goiser/initiator"
)

// Load is verified I/O in the background: each worker writes its own part of a disk and reads it back.
type Load struct {
	rounds  atomic.Int64
	stopped atomic.Bool
	workers sync.WaitGroup
	failure atomic.Pointer[error]
}

// StartLoad starts workers, which take turns at the sizes.
func StartLoad(t *testing.T, disk *initiator.Disk, workers int, sizes ...int) *Load {
	l := new(Load)
	for worker := range workers {
		l.workers.Go(func() {
			size, offset := sizes[worker%len(sizes)], int64(worker*slices.Max(sizes))
			written, read := Random(uint64(worker), size), make([]byte, size)
			for !l.stopped.Load() {
				for i := 0; i < size; i += 512 {
					written[i]++
				}
				_, err := disk.WriteAt(written, offset)
				if err == nil {
					_, err = disk.ReadAt(read, offset)
				}
				if err == nil && !bytes.Equal(read, written) {
					err = fmt.Errorf("%d bytes at %d do not read back as written", size, offset)
				}
				if err != nil {
					l.failure.CompareAndSwap(nil, &err)
					return
				}
				l.rounds.Add(1)
			}
		})
	}
	t.Cleanup(func() { l.stopped.Store(true) })
	return l
}

// Advance waits for n more rounds.
func (l *Load) Advance(t *testing.T, n int) {
	t.Helper()
	goal := l.rounds.Load() + int64(n)
	Eventually(t, "I/O goes on", func() bool { return l.rounds.Load() >= goal || l.failure.Load() != nil })
	l.check(t)
}

// Stop waits for the workers, none of which may have failed.
func (l *Load) Stop(t *testing.T) {
	t.Helper()
	l.stopped.Store(true)
	l.workers.Wait()
	l.check(t)
}

func (l *Load) check(t *testing.T) {
	t.Helper()
	if err := l.failure.Load(); err != nil {
		t.Fatal(*err)
	}
}
