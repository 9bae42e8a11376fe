package verbstest

import (
	"bytes"
	"slices"
	"testing"

	"github.com/goiser/goiser/verbs"
)

// One window goes through more keys than eight bits hold, for Reads and Writes, with local and remote
// invalidation.
func testWindowKeysWrap(t *testing.T, config Config) {
	a, b := connect(t, config)
	const size = 512
	bind := a.bind(0, size, 0)
	invalidate := &verbs.Invalidate{Work: signalled(5)}
	read := &verbs.Read{Work: signalled(6), To: b.sink(0, size)}
	write := &verbs.Write{Work: signalled(6), From: b.open.span(0, size)}
	response := &verbs.Send{Work: signalled(2), Head: b.inbox()}
	command := a.prepare(bind, &verbs.Send{Work: signalled(1), Head: a.inbox()})
	transfers := [][]verbs.Chain{b.prepare(read), b.prepare(write)}
	responseChain, invalidateChain := b.prepare(response), a.prepare(invalidate)

	for i := range 300 {
		bind.Bytes = a.private.bytes[i*size:][:size]
		bind.Access = []verbs.Access{verbs.RemoteRead, verbs.RemoteWrite}[i%2]
		read.From, write.To, invalidate.Key = through(bind), through(bind), bind.Key
		response.Invalidate = []verbs.Key{bind.Key, bind.Key, 0}[i%3]

		a.receive(3, a.inbox())
		b.receive(4, b.inbox())
		must(t, a.qp.Post(nil, command))
		a.expect(1)
		b.expect(4)
		must(t, b.qp.Post(nil, transfers[i%2]))
		b.expect(6)
		must(t, b.qp.Post(nil, responseChain))
		b.expect(2)
		if got := a.expect(3).Invalidated; got != response.Invalidate {
			t.Fatalf("round %d invalidated key %#x, want %#x", i, got, response.Invalidate)
		}
		if response.Invalidate == 0 {
			must(t, a.qp.Post(nil, invalidateChain))
			a.expect(5)
		}
		expectBytes(t, "the window", bind.Bytes, b.open.bytes[:size])
		bind.Key = bind.Key.Next()
	}
}

func testWindowAsSink(t *testing.T, config Config) {
	a, b := connect(t, config)
	if !a.limits.RemoteSink {
		t.Skip("the sink of a Read needs no remote key")
	}
	bind := a.bind(page, page, verbs.RemoteWrite)
	expectPlaced(t, a.private.bytes, page, b.open.bytes[:page], func() {
		a.post(bind, &verbs.Read{Work: signalled(1), From: b.open.remote(0), To: verbs.Span{Bytes: bind.Bytes, Key: bind.Key}},
			&verbs.Invalidate{Work: signalled(2), Key: bind.Key})
		a.expect(1)
	})
	a.expect(2)
}

// A type 1 window goes through more keys than eight bits hold, bound in the middle of a chain and
// closed by an empty Bind. Its last key is then dead.
func testWindowOfType1(t *testing.T, config Config) {
	a, b := connectSilently(t, config, verbs.QueueConfig{Type1Windows: true})
	const size = 512
	bind := a.bind(0, size, verbs.RemoteWrite)
	unbind := &verbs.Bind{Work: signalled(3), Window: bind.Window, Region: bind.Region, Key: bind.Window.InitialKey()}
	write := &verbs.Write{From: b.open.span(0, size)}
	command := a.prepare(&verbs.Send{Head: a.inbox()}, bind, &verbs.Send{Work: signalled(1), Head: a.inbox()})
	response, closing := b.prepare(write, &verbs.Send{Work: signalled(2), Head: b.inbox()}), a.prepare(unbind)

	for i := range 150 {
		bind.Bytes, bind.Key = a.private.bytes[i*size:][:size], unbind.Key.Next()
		write.To, unbind.Key = through(bind), bind.Key.Next()
		a.receive(4, a.inbox())
		b.receive(5, b.inbox())
		b.receive(6, b.inbox())
		must(t, a.qp.Post(nil, command))
		a.expect(1)
		b.expect(5)
		b.expect(6)
		must(t, b.qp.Post(nil, response))
		b.expect(2)
		a.expect(4)
		must(t, a.qp.Post(nil, closing))
		a.expect(3)
		expectBytes(t, "the window", bind.Bytes, b.open.bytes[:size])
	}
	expectDead(t, config, b, through(bind), bind.Bytes)
}

func testBoundRegionStaysOpen(t *testing.T, config Config) {
	a, b := connect(t, config)
	bind := a.opened(verbs.RemoteWrite)
	if a.private.Close() == nil {
		a.forget(a.private)
		t.Fatal("a region closed with a window bound to it")
	}
	b.post(&verbs.Write{From: b.private.span(0, page), To: through(bind)})
	b.notify(0)
	expectBytes(t, "the window", bind.Bytes, b.private.bytes[:page])
	// Teardown now shows that closing the queue pair frees the window.
}

// forget leaves a region out of the teardown.
func (e *end) forget(closed area) {
	e.regions = slices.DeleteFunc(e.regions, func(region verbs.Region) bool { return region == closed.Region })
}

func testDeadKey(t *testing.T, config Config) {
	for _, c := range []struct {
		name string
		kill func(owner *end) (dead verbs.Remote, memory []byte)
	}{
		{"RemoteInvalidation", func(owner *end) (verbs.Remote, []byte) {
			bind := owner.opened(verbs.RemoteWrite)
			owner.peer.notify(bind.Key)
			return through(bind), bind.Bytes
		}},
		{"LocalInvalidation", func(owner *end) (verbs.Remote, []byte) {
			bind := owner.opened(verbs.RemoteWrite)
			owner.post(&verbs.Invalidate{Work: signalled(1), Key: bind.Key})
			owner.expect(1)
			return through(bind), bind.Bytes
		}},
		{"Rebinding", func(owner *end) (verbs.Remote, []byte) {
			bind := owner.opened(verbs.RemoteWrite)
			old := through(bind)
			owner.peer.notify(bind.Key)
			bind.Key = bind.Key.Next()
			owner.post(bind)
			owner.expect(bind.ID)
			return old, bind.Bytes
		}},
		{"ClosedRegion", func(owner *end) (verbs.Remote, []byte) {
			old := owner.open.remote(0)
			owner.peer.post(&verbs.Write{From: owner.peer.private.span(page, page), To: old})
			owner.peer.notify(0)
			must(owner.t, owner.open.Close())
			owner.forget(owner.open)
			return old, owner.open.bytes
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			a, b := connect(t, config)
			dead, memory := c.kill(a)
			expectDead(t, config, b, dead, memory)
		})
	}
}

// expectDead checks that a Write through a key breaks the connection, and leaves the memory alone.
func expectDead(t *testing.T, config Config, writer *end, dead verbs.Remote, memory []byte) {
	before := bytes.Clone(memory)
	writer.post(&verbs.Write{Work: signalled(1), From: writer.private.span(0, min(page, len(memory))), To: dead})
	_ = writer.failure()
	if config.Strict { // A device may show no more than a disconnection.
		writer.expectStatus(verbs.RemoteAccess)
	}
	expectBytes(t, "memory behind a dead key", memory, before)
}
