package initiator_test

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/verbs"
)

func TestQueueTakesAnyNumberAndLength(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme initiator.Transport) {
		queue := open(t, serveMemory(t).url(scheme), initiator.Options{Depth: 2})
		buffers, want := queue.Memory(), random(4, len(queue.Memory()))
		copy(buffers, want)
		check(t, run(t, queue, &initiator.Request{Op: initiator.OpWrite, Data: buffers, FUA: true}))
		clear(buffers)
		var reads []*initiator.Request
		for at := 0; at < len(buffers); at += 8192 {
			reads = append(reads, &initiator.Request{Op: initiator.OpRead, Offset: int64(at), Data: buffers[at:][:8192]})
		}
		check(t, run(t, queue, reads...))
		if !bytes.Equal(buffers, want) {
			t.Error("the data differs")
		}
	})
}

func TestQueueRefusesBadRequests(t *testing.T) {
	queue := open(t, serveMemory(t).url(initiator.TCP), initiator.Options{})
	for mention, r := range map[string]*initiator.Request{
		"Queue.Memory": {Data: make([]byte, 512)},
		"whole blocks": {Offset: 1, Data: queue.Memory()[:512]},
		"outside":      {Op: initiator.OpWriteZeroes, Offset: 512, Length: diskSize},
		"no operation": {Op: 99},
		"CDB":          {Op: initiator.OpCommand},
	} {
		wantError(t, run(t, queue, r), nil, mention)
	}
}

func TestOwnerSleepsOnTheDescriptor(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme initiator.Transport) {
		queue := open(t, serveMemory(t).url(scheme), initiator.Options{PingInterval: time.Hour})
		sleep := func() {
			if fd, _, idle := queue.Arm(); idle {
				if n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(testTimeout.Milliseconds())); n == 0 && err == nil {
					t.Fatal("a wake-up was lost")
				}
			}
		}
		for i := range 100 {
			queue.Submit(&initiator.Request{Op: initiator.Op(i % 2), Data: queue.Memory()[:512<<(i%13)]})
			for len(queue.Poll()) == 0 {
				sleep()
			}
			go queue.Wake()
			sleep()
		}
	})
}

func TestWaitEnds(t *testing.T) {
	queue := open(t, serveMemory(t).url(initiator.TCP), initiator.Options{})
	go queue.Wake()
	if finished, err := queue.Wait(t.Context()); len(finished) != 0 || err != nil {
		t.Errorf("after a Wake: %v, %v", finished, err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if _, err := queue.Wait(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("after the deadline: %v", err)
	}
}

func TestAbortFailsEverything(t *testing.T) {
	m := newMock(t, nil)
	queue := open(t, m.url(), initiator.Options{})
	m.onCommand(func(*command) bool {
		queue.Abort()
		return true
	})
	for range 2 {
		wantError(t, run(t, queue, &initiator.Request{Op: initiator.OpWrite, Data: queue.Memory()[:512]}), initiator.ErrClosed, "")
	}
	if state := queue.Paths()[0].State; state != initiator.PathClosed {
		t.Errorf("the path is %s", state)
	}
}

func TestTimestampsAreInOrder(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme initiator.Transport) {
		queue := open(t, serveMemory(t).url(scheme), initiator.Options{Timestamps: true})
		r := &initiator.Request{Data: queue.Memory()[:4096]}
		check(t, run(t, queue, r))
		const skew = 50 * time.Microsecond // Between two readers of one clock.
		if r.Submitted <= 0 || r.Sent < r.Submitted || r.Completed < r.Sent-skew || r.Polled < r.Completed-skew || queue.Info().Clock != verbs.SoftwareClock {
			t.Errorf("times are %+v by clock %q", r.Times, queue.Info().Clock)
		}
	})
}

func BenchmarkQueue(b *testing.B) {
	for _, scheme := range []initiator.Transport{initiator.TCP, initiator.ISERTCP} {
		b.Run(string(scheme), func(b *testing.B) {
			queue := open(b, serve(b, oneDisk(target.Disk{Backend: backend.NewNull(diskSize)})).url(scheme), initiator.Options{})
			for i := range queue.Info().Depth {
				queue.Submit(&initiator.Request{Data: queue.Memory()[i*4096:][:4096]})
			}
			b.ReportAllocs()
			b.ResetTimer()
			for n := 0; n < b.N; {
				finished, err := queue.Wait(b.Context())
				check(b, err)
				for _, r := range finished {
					n++
					if r.Err != nil {
						b.Fatal(r.Err)
					}
					queue.Submit(r)
				}
			}
		})
	}
}

func BenchmarkDiskReadAt(b *testing.B) {
	disk := dial(b, serve(b, oneDisk(target.Disk{Backend: backend.NewNull(diskSize)})).url(initiator.TCP), initiator.Options{})
	buffer := make([]byte, 4096)
	b.ReportAllocs()
	for b.Loop() {
		if _, err := disk.ReadAt(buffer, 0); err != nil {
			b.Fatal(err)
		}
	}
}

func TestOwnerThatOnlyPollsGetsItsAnswers(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme initiator.Transport) {
		const depth = 128
		queue := open(t, serveMemory(t).url(scheme), initiator.Options{Depth: depth})
		for inFlight := 1; ; inFlight++ {
			queue.Submit(&initiator.Request{Data: queue.Memory()[:512]})
			if len(queue.Poll()) > 0 {
				return
			}
			if inFlight == depth {
				t.Fatal("nothing comes back until the window is full")
			}
			time.Sleep(time.Duration(inFlight) * time.Millisecond)
		}
	})
}

func TestOwnerThatWasAwayKeepsItsSession(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme initiator.Transport) {
		const interval = 200 * time.Millisecond
		s := serveMemory(t)
		queue := open(t, s.url(scheme), initiator.Options{PingInterval: interval})
		for range 6 { // Each Poll sends a ping, or finds that one was sent long ago.
			time.Sleep(2 * interval)
			queue.Poll()
		}
		check(t, run(t, queue, &initiator.Request{Op: initiator.OpFlush}))
		if n := queue.Stats().Reconnects; n > 0 {
			t.Errorf("the session was lost %d times", n)
		}
	})
}

func TestSiblingsShareOneOwner(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme initiator.Transport) {
		const count, size = 5, 8192
		queues := []*initiator.Queue{open(t, serveMemory(t).url(scheme), initiator.Options{})}
		for i := range count - 1 {
			sibling, err := queues[i].OpenSibling(t.Context(), serveMemory(t).url(scheme), 0, initiator.Options{InitiatorName: "iqn.2026-01.test.lab:sibling"})
			check(t, err)
			defer sibling.Close()
			queues = append(queues, sibling)
		}
		// each submits a request to every queue, and waits on only the last.
		each := func(op initiator.Op) {
			for _, q := range queues {
				q.Submit(&initiator.Request{Op: op, Data: q.Memory()[:size]})
			}
			for left := len(queues); left > 0; {
				finished, err := queues[len(queues)-1].Wait(t.Context())
				check(t, err)
				for _, r := range finished {
					check(t, r.Err)
					left--
				}
			}
		}
		for i, q := range queues {
			copy(q.Memory(), random(byte(i), size))
		}
		each(initiator.OpWrite)

		first := queues[0]
		orphan := &initiator.Request{Data: first.Memory()[:size]}
		first.Submit(orphan)
		check(t, first.Close())
		if finished := queues[1].Poll(); len(finished) != 1 || orphan.Data != nil || !errors.Is(orphan.Err, initiator.ErrClosed) {
			t.Errorf("a closed queue's request has %d bytes of unmapped memory, and the error %v", len(orphan.Data), orphan.Err)
		}
		_, err := first.OpenSibling(t.Context(), serveMemory(t).url(scheme), 0, initiator.Options{})
		wantError(t, err, initiator.ErrClosed, "closed")
		queues = queues[1:]
		for _, q := range queues {
			clear(q.Memory())
		}
		each(initiator.OpRead)
		for i, q := range queues {
			if !bytes.Equal(q.Memory()[:size], random(byte(i+1), size)) {
				t.Errorf("queue %d reads another disk's data", i+1)
			}
		}
	})
}
