// Package faults breaks what lies around the target and the initiator: the power, the disk and the
// network. Tests of whole-process counts cannot run in parallel, so none here does.
package faults

import (
	"context"
	"errors"
	"os"
	"runtime"
	"strings"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/verified"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	depth    = 8
	loadSize = depth * verified.LaneSize
	block    = verified.BlockSize
)

// eachTransport runs a test on the transports that need no device.
func eachTransport(t *testing.T, test func(t *testing.T, scheme string)) {
	for _, scheme := range []string{"iscsi", "iser+tcp"} {
		t.Run(scheme, func(t *testing.T) { test(t, scheme) })
	}
}

// open returns a queue with the memory for a Load.
func open(t *testing.T, url string, options initiator.Options) *initiator.Queue {
	t.Helper()
	options.InitiatorName = rig.InitiatorName
	options.Logger, _ = rig.Logger(t, "initiator")
	q, err := initiator.OpenQueue(t.Context(), url, loadSize, options)
	rig.Check(t, err)
	t.Cleanup(func() { q.Close() })
	return q
}

// do runs one request.
func do(t *testing.T, q *initiator.Queue, r initiator.Request) error {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), rig.Timeout)
	defer cancel()
	q.Submit(&r)
	for {
		finished, err := q.Wait(ctx)
		rig.Check(t, err)
		if len(finished) > 0 {
			return r.Err
		}
	}
}

// running is a Load at work in the background. None of its requests may fail.
type running struct {
	*verified.Load
	t       *testing.T
	cancel  func()
	ended   chan struct{}
	failure error
}

func start(t *testing.T, q *initiator.Queue, load *verified.Load) *running {
	ctx, cancel := context.WithCancel(t.Context())
	r := &running{Load: load, t: t, cancel: cancel, ended: make(chan struct{})}
	go func() {
		defer close(r.ended)
		r.failure = load.Run(ctx, q)
	}()
	t.Cleanup(func() {
		q.Abort()
		<-r.ended
	})
	return r
}

// await waits for a condition, unless the load ends first.
func (r *running) await(what string, condition func() bool) {
	r.t.Helper()
	rig.Eventually(r.t, what, func() bool {
		select {
		case <-r.ended:
			rig.Check(r.t, r.failure)
		default:
		}
		return condition()
	})
}

// progress waits until more requests have succeeded than were in flight.
func (r *running) progress() {
	r.t.Helper()
	goal := r.Done() + 3*depth
	r.await("the load goes on", func() bool { return r.Done() >= goal })
}

func (r *running) stop() {
	r.t.Helper()
	r.cancel()
	r.await("the load ends", func() bool {
		select {
		case <-r.ended:
			return true
		default:
			return false
		}
	})
	rig.Check(r.t, r.failure)
}

// kill drops the load's session with its commands in flight.
func (r *running) kill(q *initiator.Queue) {
	r.t.Helper()
	q.Abort()
	<-r.ended
	if !errors.Is(r.failure, initiator.ErrClosed) {
		r.t.Fatal(r.failure)
	}
	q.Close()
}

// usage is what this process holds, for both ends.
type usage struct{ goroutines, descriptors int }

func measure(t *testing.T) usage {
	descriptors, err := os.ReadDir("/proc/self/fd")
	rig.Check(t, err)
	stacks := make([]byte, 4<<20)
	all := string(stacks[:runtime.Stack(stacks, true)])
	return usage{strings.Count("\n\n"+all, "\n\ngoroutine "), len(descriptors)}
}

// awaitIdle waits until a server has no connection, and checks that it has taken everything back. A
// protection domain refuses to close while it has a region, a queue pair or their windows, and the
// server logs that.
func awaitIdle(t *testing.T, s *rig.Server) {
	t.Helper()
	rig.Eventually(t, "the target has no connections", func() bool { return s.Status().Connections == 0 })
	if status := s.Status(); status.BuffersLent != 0 || len(status.Sessions) != 0 {
		t.Errorf("an idle target has %d bytes on loan and %d sessions", status.BuffersLent, len(status.Sessions))
	}
	if strings.Contains(s.Log.String(), "did not close cleanly") {
		t.Error("a connection did not close cleanly")
	}
}

// awaitBaseline waits until the process holds no more than it did.
func awaitBaseline(t *testing.T, baseline usage) {
	t.Helper()
	var now usage
	defer func() { t.Logf("at first %+v, at last %+v", baseline, now) }()
	rig.Eventually(t, "goroutines and descriptors are back to where they were", func() bool {
		now = measure(t)
		return now.goroutines <= baseline.goroutines && now.descriptors <= baseline.descriptors
	})
}
