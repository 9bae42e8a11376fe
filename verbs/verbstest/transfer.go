package verbstest

import (
	"bytes"
	"errors"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/alloctest"
	"github.com/goiser/goiser/verbs"
)

// sizes returns lengths with every remainder of four, from one byte to many packets.
func (e *end) sizes() []int {
	return slices.DeleteFunc([]int{1, 2, 3, 76, 255, page, 9001, 1 << 16, areaSize - page},
		func(size int) bool { return size > e.limits.MaxTransfer })
}

// expectPlaced checks that transfer puts source at the offset in memory, and changes nothing else.
func expectPlaced(t *testing.T, memory []byte, offset int, source []byte, transfer func()) {
	t.Helper()
	scramble(source, uint64(len(source)))
	want := bytes.Clone(memory)
	copy(want[offset:], source)
	transfer()
	expectBytes(t, "the destination", memory, want)
}

func testSend(t *testing.T, config Config) {
	eitherWay(t, config, func(t *testing.T, a, b *end) {
		for _, size := range a.sizes() {
			from := a.private.span(1, size)
			expectPlaced(t, b.private.bytes, 3, from.Bytes, func() {
				b.receive(1, b.private.span(3, size+size%2))
				a.post(&verbs.Send{Work: signalled(2), Head: from})
				a.expect(2)
				if got, want := b.expect(1), (verbs.Completion{ID: 1, Length: uint32(size)}); got != want {
					t.Errorf("got %+v, want %+v", got, want)
				}
			})
		}
	})
}

func testGather(t *testing.T, config Config) {
	a, b := connect(t, config)
	if a.limits.MaxSpans < 2 {
		t.Skip("the device cannot gather")
	}
	for _, size := range a.sizes() {
		head, tail := a.private.span(0, min(76, size)), a.open.span(5, size-min(76, size))
		scramble(tail.Bytes, uint64(size))
		b.receive(1, b.private.span(0, size))
		a.post(&verbs.Send{Work: signalled(2), Head: head, Tail: tail})
		a.expect(2)
		expectBytes(t, "the message", b.private.bytes[:b.expect(1).Length], slices.Concat(head.Bytes, tail.Bytes))
	}
}

func testWrite(t *testing.T, config Config) {
	eitherWay(t, config, func(t *testing.T, a, b *end) {
		for _, size := range a.sizes() {
			from := a.private.span(1, size)
			expectPlaced(t, b.open.bytes, 3, from.Bytes, func() {
				a.post(&verbs.Write{From: from, To: b.open.remote(3)})
				a.notify(0)
			})
		}
	})
}

func testRead(t *testing.T, config Config) {
	eitherWay(t, config, func(t *testing.T, a, b *end) {
		for _, size := range a.sizes() {
			expectPlaced(t, a.open.bytes, 3, b.open.bytes[1:][:size], func() {
				a.post(&verbs.Read{Work: signalled(1), From: b.open.remote(1), To: a.sink(3, size)})
				a.expect(1)
			})
		}
	})
}

func testReadsBeyondDepth(t *testing.T, config Config) {
	a, b := connect(t, config)
	const reads = queueLength - 1
	var requests []verbs.Request
	for i := range reads {
		requests = append(requests, &verbs.Read{Work: signalled(uint64(i)), From: b.open.remote(i * page), To: a.sink(i*page, page)})
	}
	b.receive(1, b.inbox())
	a.post(append(requests, &verbs.Send{Work: signalled(reads), Head: a.inbox()})...)
	for id := range uint64(queueLength) {
		a.expect(id)
	}
	b.expect(1)
	expectBytes(t, "the sinks", a.open.bytes[:reads*page], b.open.bytes[:reads*page])
}

// Each round fills the send queue, and its one completion must free all of it.
func testSelectiveSignalling(t *testing.T, config Config) {
	a, b := connect(t, config)
	var chains []verbs.Chain
	var last *verbs.Write
	for i := range queueLength {
		last = &verbs.Write{Work: verbs.Work{ID: 99}, From: a.private.span(i*64, 64), To: b.open.remote(i * 64)}
		chains = append(chains, a.prepare(last)...)
	}
	for round := range uint64(5) {
		last.Work = signalled(round)
		must(t, a.qp.Post(nil, chains))
		last.ID = 98 // Post has read it.
		a.expect(round)
	}
	a.notify(0)
	expectBytes(t, "the destination", b.open.bytes[:queueLength*64], a.private.bytes[:queueLength*64])
}

// arm arms the queue pair and polls it, as an owner does before it sleeps.
func (e *end) arm() unix.PollFd {
	wakeup, err := e.qp.Arm()
	must(e.t, err)
	e.poll()
	watch := unix.PollFd{Fd: int32(wakeup.FD), Events: unix.POLLIN}
	if wakeup.Writable {
		watch.Events |= unix.POLLOUT
	}
	return watch
}

func sleep(t *testing.T, watches ...unix.PollFd) {
	t.Helper()
	n, err := unix.Poll(watches, int(timeout.Milliseconds()))
	if errors.Is(err, unix.EINTR) {
		return
	}
	must(t, err)
	if n == 0 {
		t.Fatalf("no wake-up in %v", timeout)
	}
}

func testWakeUp(t *testing.T, config Config) {
	a, b := connect(t, config)
	for id := range uint64(3) {
		b.receive(id, b.inbox())
		watch := b.arm()
		a.post(&verbs.Send{Work: signalled(id), Head: a.inbox()})
		a.poll()
		for len(b.polled) == 0 && b.err == nil {
			sleep(t, watch)
			watch = b.arm()
		}
		b.expect(id)
		a.expect(id)
	}

	// Long Reads get through though both ends sleep whenever they are told they may.
	size := min(areaSize, a.limits.MaxTransfer)
	for i := range queueLength {
		a.post(&verbs.Read{Work: signalled(uint64(i)), From: b.open.remote(0), To: a.sink(0, size)})
	}
	for watchA, watchB := a.arm(), b.arm(); len(a.polled) < queueLength && a.err == nil; watchA, watchB = a.arm(), b.arm() {
		sleep(t, watchA, watchB)
	}
	for id := range uint64(queueLength) {
		a.expect(id)
	}

	watch := b.arm()
	a.close()
	for b.err == nil {
		sleep(t, watch)
		watch = b.arm()
	}
}

func monotonic(t *testing.T) time.Duration {
	var now unix.Timespec
	must(t, unix.ClockGettime(unix.CLOCK_MONOTONIC, &now))
	return time.Duration(now.Nano())
}

func testTimestamps(t *testing.T, config Config) {
	a, _ := connect(t, config)
	if sent, received := a.notify(0); a.qp.Clock() != verbs.NoClock || sent.Time != 0 || received.Time != 0 {
		t.Errorf("without timestamps: clock %q, times %v and %v", a.qp.Clock(), sent.Time, received.Time)
	}
	a.close()
	a.peer.close()

	a, _ = connectSilently(t, config, verbs.QueueConfig{Timestamps: true})
	if a.qp.Clock() == verbs.NoClock {
		t.Error("timestamps have no clock")
	}
	const skew = time.Second // A clock's offset is measured, and so inexact.
	var previous time.Duration
	for range 3 {
		before := monotonic(t)
		sent, received := a.notify(0)
		after := monotonic(t)
		if min(sent.Time, received.Time) < before-skew || max(sent.Time, received.Time) > after+skew || sent.Time <= previous {
			t.Errorf("times %v and %v, want them between %v and %v, and after %v", sent.Time, received.Time, before, after, previous)
		}
		previous = sent.Time
	}
}

// The round is an iSER command's: bind and Send one way; Read, Write and Send with Invalidate back.
func testNoAllocation(t *testing.T, config Config) {
	a, b := connect(t, config)
	command := []verbs.Request{&verbs.Send{Work: signalled(1), Head: a.private.span(0, 76)}}
	read := &verbs.Read{Work: signalled(5), From: a.open.remote(0), To: b.sink(0, page)}
	write := &verbs.Write{From: b.private.span(page, page), To: a.open.remote(page)}
	response := &verbs.Send{Work: signalled(2), Head: b.private.span(0, 76)}
	var bind *verbs.Bind
	if a.limits.MaxWindows > 0 {
		bind = a.bind(page, page, verbs.RemoteWrite)
		command = []verbs.Request{bind, command[0]}
	}
	commandChain, responseChain := a.prepare(command...), b.prepare(read, write, response)
	inboxA, inboxB := []verbs.Receive{{ID: 3, To: a.inbox()}}, []verbs.Receive{{ID: 4, To: b.inbox()}}

	alloctest.None(t, func() {
		for range 200 {
			if bind != nil {
				bind.Key = bind.Key.Next()
				write.To, response.Invalidate = through(bind), bind.Key
			}
			must(t, b.qp.Post(inboxB, nil))
			must(t, a.qp.Post(inboxA, commandChain))
			a.expect(1)
			b.expect(4)
			a.arm()
			must(t, b.qp.Post(nil, responseChain))
			b.expect(5)
			b.expect(2)
			a.expect(3)
		}
	})
}
