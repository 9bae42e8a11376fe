package verbstest

import (
	"bytes"
	"errors"
	"testing"

	"github.com/goiser/goiser/verbs"
)

// mistake is something that end a does wrong, and what each end is then told.
type mistake struct {
	name          string
	make          func(a, b *end)
	atFault, peer verbs.Status
}

func (e *end) writeTo(to verbs.Remote, size int) {
	e.post(&verbs.Write{From: e.private.span(0, size), To: to})
}

func (e *end) readFrom(from verbs.Remote, size int) {
	e.post(&verbs.Read{From: from, To: e.sink(0, size)})
}

func (e *end) sendInvalidate(key verbs.Key) {
	e.peer.receive(1, e.peer.inbox())
	e.post(&verbs.Send{Head: e.inbox(), Invalidate: key})
}

func moved(remote verbs.Remote, by int) verbs.Remote {
	remote.Address += uint64(by)
	return remote
}

// foreign registers e's open area again, in a domain of its own.
func (e *end) foreign() area {
	domain, err := e.endpoint.Device().NewDomain()
	must(e.t, err)
	region, err := domain.Register(e.open.bytes, verbs.LocalWrite|verbs.RemoteWrite|verbs.BindWindows)
	must(e.t, err)
	e.t.Cleanup(func() { must(e.t, errors.Join(region.Close(), domain.Close())) })
	return area{region, e.open.bytes}
}

func remoteMistakes(config Config) []mistake {
	denied := func(name string, access func(a, b *end)) mistake {
		return mistake{name, access, verbs.RemoteAccess, verbs.RemoteAccess}
	}
	const both = verbs.RemoteRead | verbs.RemoteWrite
	return []mistake{
		denied("WritePastWindow", func(a, b *end) { a.writeTo(moved(through(b.opened(both)), 1), page) }),
		denied("WriteBeforeWindow", func(a, b *end) { a.writeTo(moved(through(b.opened(both)), -1), 2) }),
		denied("ReadPastWindow", func(a, b *end) { a.readFrom(moved(through(b.opened(both)), 1), page) }),
		denied("WriteToReadWindow", func(a, b *end) { a.writeTo(through(b.opened(verbs.RemoteRead)), 8) }),
		denied("ReadFromWriteWindow", func(a, b *end) { a.readFrom(through(b.opened(verbs.RemoteWrite)), 8) }),
		denied("WindowOfAnotherQueuePair", func(a, b *end) {
			own := through(b.opened(both))
			_, other := connect(a.t, config)
			a.writeTo(verbs.Remote{Address: own.Address, Key: other.opened(both).Key}, 8)
		}),
		denied("WritePastRegion", func(a, b *end) { a.writeTo(b.open.remote(areaSize-7), 8) }),
		denied("AddressWraps", func(a, b *end) { a.writeTo(verbs.Remote{Address: 1<<64 - 4, Key: b.open.RemoteKey()}, 8) }),
		denied("WriteWithoutRight", func(a, b *end) { a.writeTo(b.private.remote(0), 8) }),
		denied("ReadWithoutRight", func(a, b *end) { a.readFrom(b.private.remote(0), 8) }),
		denied("RegionOfAnotherDomain", func(a, b *end) { a.writeTo(b.foreign().remote(0), 8) }),
		denied("InvalidateRegion", func(a, b *end) { a.sendInvalidate(b.open.RemoteKey()) }),
		denied("InvalidateUnboundWindow", func(a, b *end) { a.sendInvalidate(b.bind(0, page, both).Window.InitialKey()) }),
		{"NoReceive", func(a, _ *end) { a.post(&verbs.Send{Head: a.inbox()}) }, verbs.NoReceive, verbs.NoReceive},
		{"ShortReceive", func(a, b *end) {
			b.receive(1, b.private.span(0, inboxSize-1))
			a.post(&verbs.Send{Head: a.inbox()})
		}, verbs.RemoteInvalid, verbs.LocalLength},
	}
}

func localMistakes() []mistake {
	unprotected := func(name string, post func(a, b *end)) mistake {
		return mistake{name, post, verbs.LocalProtection, verbs.RemoteOperation}
	}
	misbound := func(name string, requests func(a *end, bind *verbs.Bind) []verbs.Request) mistake {
		post := func(a, _ *end) { a.post(requests(a, a.bind(0, page, verbs.RemoteWrite))...) }
		return mistake{name, post, verbs.BindFailed, verbs.RemoteOperation}
	}
	spoiled := func(name string, spoil func(a *end, bind *verbs.Bind)) mistake {
		return misbound(name, func(a *end, bind *verbs.Bind) []verbs.Request {
			spoil(a, bind)
			return []verbs.Request{bind}
		})
	}
	return []mistake{
		unprotected("SpanOutsideRegion", func(a, _ *end) {
			a.post(&verbs.Send{Head: verbs.Span{Bytes: a.open.bytes[:8], Key: a.private.LocalKey()}})
		}),
		unprotected("SpanOfAnotherDomain", func(a, b *end) { a.post(&verbs.Write{From: a.foreign().span(0, 8), To: b.open.remote(0)}) }),
		unprotected("ReceiveWithoutRight", func(a, b *end) {
			a.receive(1, a.register(a.private.bytes, 0).span(0, inboxSize))
			b.post(&verbs.Send{Head: b.inbox()})
		}),
		unprotected("SinkWithoutRight", func(a, b *end) {
			a.post(&verbs.Read{From: b.open.remote(0), To: verbs.Span{Bytes: a.private.bytes[:8], Key: a.private.RemoteKey()}})
		}),
		spoiled("BindOutsideRegion", func(a *end, bind *verbs.Bind) { bind.Bytes = a.open.bytes[:page] }),
		spoiled("BindWithoutRight", func(a *end, bind *verbs.Bind) { bind.Region, bind.Bytes = a.open.Region, a.open.bytes[:page] }),
		spoiled("BindInAnotherDomain", func(a *end, bind *verbs.Bind) { bind.Region, bind.Bytes = a.foreign().Region, a.open.bytes[:page] }),
		spoiled("BindNothing", func(_ *end, bind *verbs.Bind) { bind.Bytes = bind.Bytes[:0] }),
		spoiled("BindOldKey", func(_ *end, bind *verbs.Bind) { bind.Key = bind.Window.InitialKey() }),
		spoiled("BindForeignKey", func(_ *end, bind *verbs.Bind) { bind.Key += 0x100 }),
		misbound("BindTwice", func(_ *end, bind *verbs.Bind) []verbs.Request {
			again := *bind
			again.Key = bind.Key.Next()
			return []verbs.Request{bind, &again}
		}),
		misbound("InvalidateTwice", func(_ *end, bind *verbs.Bind) []verbs.Request {
			return []verbs.Request{bind, &verbs.Invalidate{Key: bind.Key}, &verbs.Invalidate{Key: bind.Key}}
		}),
		misbound("InvalidateOwnRegion", func(a *end, _ *verbs.Bind) []verbs.Request {
			return []verbs.Request{&verbs.Invalidate{Key: a.open.RemoteKey()}}
		}),
	}
}

func testStrict(t *testing.T, config Config) {
	for _, m := range append(remoteMistakes(config), localMistakes()...) {
		t.Run(m.name, func(t *testing.T) {
			a, b := connect(t, config)
			guarded := [][]byte{a.private.bytes, a.open.bytes, b.private.bytes[:areaSize-inboxSize], b.open.bytes}
			before := bytes.Join(guarded, nil)
			m.make(a, b)
			a.expectStatus(m.atFault)
			b.expectStatus(m.peer)
			expectBytes(t, "memory after a refused request", bytes.Join(guarded, nil), before)
		})
	}
	t.Run("SendSlotsAreHeld", func(t *testing.T) { testSendSlotsAreHeld(t, config) })
	t.Run("ReceiveQueueFull", func(t *testing.T) {
		a, _ := connect(t, config)
		for range queueLength {
			a.receive(1, a.inbox())
		}
		expectFull(t, a.qp.Post([]verbs.Receive{{To: a.inbox()}}, nil))
	})
	t.Run("AcceptingSideSendsFirst", func(t *testing.T) {
		client, server := connectSilently(t, config, verbs.QueueConfig{})
		client.receive(1, client.inbox())
		server.post(&verbs.Send{Head: server.inbox()})
		server.expectStatus(verbs.RemoteOperation)
		server.close()
		if err := client.failure(); !errors.Is(err, verbs.ErrDisconnected) || len(client.polled) > 0 {
			t.Errorf("got %v and completions %v, want only ErrDisconnected", err, client.polled)
		}
	})
}

func testSendSlotsAreHeld(t *testing.T, config Config) {
	for name, signal := range map[string]bool{"Unsignalled": false, "NotPolled": true} {
		t.Run(name, func(t *testing.T) {
			a, b := connect(t, config)
			chain := a.prepare(&verbs.Send{Work: verbs.Work{Signal: signal}, Head: a.inbox()})
			for id := range uint64(queueLength) {
				b.receive(id, b.inbox())
				must(t, a.qp.Post(nil, chain))
				if !signal {
					b.expect(id)
				}
			}
			expectFull(t, a.qp.Post(nil, chain))
		})
	}
}

func expectFull(t *testing.T, err error) {
	t.Helper()
	if !errors.Is(err, verbs.ErrQueueFull) {
		t.Errorf("got %v, want ErrQueueFull", err)
	}
}
