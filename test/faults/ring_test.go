package faults

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/uring"
	"github.com/goiser/goiser/internal/verified"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

func hasRing() bool {
	descriptors, _ := filepath.Glob("/proc/self/fd/*")
	return slices.ContainsFunc(descriptors, func(path string) bool {
		name, _ := os.Readlink(path)
		return name == "anon_inode:[io_uring]"
	})
}

// The kernel has the buffers of a direct file's commands when their session ends.
func TestSessionsEndWithTransfersInTheKernel(t *testing.T) {
	probe, err := uring.New(1, uring.AnyThread)
	if err != nil {
		t.Skip(err)
	}
	probe.Close()
	eachTransport(t, func(t *testing.T, scheme string) {
		file := openFile(t, rig.File(t, loadSize), backend.FileOptions{Direct: true})
		s := rig.Serve(t, rig.Disks(file))
		baseline, load, options := measure(t), verified.New(1, 0, depth), initiator.Options{ISID: initiator.NewISID()}
		for range 5 {
			q := open(t, s.URL(scheme, 0), options)
			r := start(t, q, load)
			r.await("the session uses io_uring", hasRing)
			r.progress()
			r.kill(q)
		}
		awaitIdle(t, s)
		awaitBaseline(t, baseline)
		rig.Check(t, load.Check(file))
	})
}

// With no descriptor to spare there is no ring, as where io_uring is forbidden.
func TestDirectFileWithoutARing(t *testing.T) {
	file := openFile(t, rig.File(t, loadSize), backend.FileOptions{Direct: true})
	q := open(t, rig.Serve(t, rig.Disks(file)).URL("iscsi", 0), initiator.Options{PingInterval: rig.Timeout})
	var limit unix.Rlimit
	rig.Check(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	rig.Check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 3, Max: limit.Max}))
	restore := func() error { return unix.Setrlimit(unix.RLIMIT_NOFILE, &limit) }
	defer func() { rig.Check(t, restore()) }()
	load := start(t, q, verified.New(1, 0, depth))
	load.progress()
	load.stop()
	rig.Check(t, errors.Join(restore(), load.Check(file)))
	if hasRing() {
		t.Error("the session has a ring after all")
	}
}
