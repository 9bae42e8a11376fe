package verbstest

import (
	"bytes"
	"errors"
	"net"
	"testing"

	"github.com/goiser/goiser/verbs"
)

func testOffers(t *testing.T, config Config) {
	listener := listen(t, config)
	client := resolve(t, config, listener.Addr(), verbs.QueueConfig{})
	// The depths differ, so that a swap shows.
	few, many := 1, min(4, client.limits.MaxReadsIn, client.limits.MaxReadsOut)
	asked := verbs.Offer{PrivateData: []byte{0x80, 1, 2, 3}, ReadsOut: few, ReadsIn: many}
	answered := verbs.Offer{PrivateData: []byte("reply"), ReadsOut: many, ReadsIn: few}

	endpoint, wait := client.request(listener, asked)
	server := newEnd(t, endpoint, verbs.QueueConfig{})
	expectOffer(t, endpoint.Peer(), asked)
	must(t, endpoint.Establish(deadline(t), answered))
	must(t, wait())
	expectOffer(t, client.endpoint.Peer(), answered)

	if got, want := client.endpoint.RemoteAddr(), listener.Addr(); got != want || endpoint.LocalAddr() != want {
		t.Errorf("the client reached %v and the server is at %v, want %v", got, endpoint.LocalAddr(), want)
	}
	if got, want := endpoint.RemoteAddr(), client.endpoint.LocalAddr(); got != want {
		t.Errorf("the server sees the client at %v, want %v", got, want)
	}
	if client.endpoint.Device() != server.endpoint.Device() {
		t.Error("two endpoints on one adapter have different devices")
	}
}

func expectOffer(t *testing.T, got, want verbs.Offer) {
	t.Helper()
	if !bytes.Equal(bytes.TrimRight(got.PrivateData, "\x00"), want.PrivateData) || got.ReadsIn != want.ReadsIn || got.ReadsOut != want.ReadsOut {
		t.Errorf("the peer's offer is %+v, want %+v", got, want)
	}
}

func testNothingListens(t *testing.T, config Config) {
	listener := listen(t, config)
	client := resolve(t, config, listener.Addr(), verbs.QueueConfig{})
	must(t, listener.Close())
	if err := client.endpoint.Establish(deadline(t), client.offer()); !errors.Is(err, verbs.ErrRefused) {
		t.Errorf("got %v, want ErrRefused", err)
	}
}

func testRejection(t *testing.T, config Config) {
	listener := listen(t, config)
	client := resolve(t, config, listener.Addr(), verbs.QueueConfig{})
	endpoint, wait := client.request(listener, client.offer())
	must(t, endpoint.Close())
	if err := wait(); !errors.Is(err, verbs.ErrRefused) {
		t.Errorf("got %v, want ErrRefused", err)
	}
}

func testListenerClose(t *testing.T, config Config) {
	listener := listen(t, config)
	accepted := make(chan error, 2)
	accept := func() {
		_, err := listener.Accept()
		accepted <- err
	}
	go accept()
	must(t, listener.Close())
	accept()
	for range 2 {
		if err := <-accepted; !errors.Is(err, net.ErrClosed) {
			t.Errorf("got %v, want net.ErrClosed", err)
		}
	}
}

// eitherWay runs a test with the connecting end as a, then with the accepting end.
func eitherWay(t *testing.T, config Config, test func(t *testing.T, a, b *end)) {
	t.Run("client", func(t *testing.T) {
		client, server := connect(t, config)
		test(t, client, server)
	})
	t.Run("server", func(t *testing.T) {
		client, server := connect(t, config)
		test(t, server, client)
	})
}

func testDisconnect(t *testing.T, config Config) {
	eitherWay(t, config, func(t *testing.T, a, b *end) {
		b.receive(1, b.inbox())
		b.receive(2, b.inbox())
		a.post(&verbs.Send{Work: signalled(3), Head: a.inbox()})
		a.expect(3)
		a.close()
		b.expect(1)
		if err := b.failure(); !errors.Is(err, verbs.ErrDisconnected) || len(b.polled) > 0 {
			t.Errorf("got %v and completions %v, want only ErrDisconnected", err, b.polled)
		}
		if _, err := b.qp.Poll(); !errors.Is(err, verbs.ErrDisconnected) {
			t.Errorf("a later Poll got %v, want ErrDisconnected", err)
		}
	})
}

func testTeardownInFlight(t *testing.T, config Config) {
	eitherWay(t, config, func(t *testing.T, a, b *end) {
		size := min(areaSize/2, a.limits.MaxTransfer)
		for _, e := range []*end{a, b} {
			for i := range uint64(4) {
				e.receive(i, e.inbox())
				e.post(&verbs.Write{From: e.private.span(0, size), To: e.peer.open.remote(0)},
					&verbs.Read{Work: signalled(10 + i), From: e.peer.open.remote(0), To: e.sink(areaSize/2, size)})
			}
		}
		a.close()
		before := bytes.Clone(a.open.bytes)
		_ = b.failure() // Which error depends on what was on the wire.
		expectBytes(t, "memory after Close", a.open.bytes, before)
	})
}
