package iwarp

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/goiser/goiser/verbs"
)

// quirky is one end of a connection. Its memory is one byte for each of these.
type quirky struct {
	t      *testing.T
	qp     *queuePair
	peer   *quirky
	region verbs.Region
	memory []byte
	polled []uint64
	err    error
}

const (
	outbox = iota
	inbox
	data
	moreData
)

const receiveID = 100

func connectQuirky(t *testing.T, options Options, config verbs.QueueConfig) (a, b *quirky) {
	provider := New(options)
	listener, err := provider.Listen(netip.AddrPortFrom(loopback(), 0))
	must(t, err)
	defer listener.Close()
	config.Sends, config.Receives, config.Prepared = 8, 8, 8
	open := func(endpoint verbs.Endpoint, fill string) *quirky {
		t.Cleanup(func() { must(t, endpoint.Close()) })
		q := &quirky{t: t, memory: []byte(fill)}
		domain, _ := endpoint.Device().NewDomain()
		qp, err := endpoint.NewQueuePair(domain, config)
		must(t, err)
		q.qp = qp.(*queuePair)
		q.region, err = domain.Register(q.memory, verbs.LocalWrite|verbs.RemoteRead|verbs.RemoteWrite|verbs.BindWindows)
		must(t, errors.Join(err, qp.Post([]verbs.Receive{{ID: receiveID, To: q.span(inbox)}}, nil)))
		return q
	}
	offer, connected := verbs.Offer{ReadsOut: 2, ReadsIn: 2}, make(chan error, 1)
	dialling, err := provider.Resolve(t.Context(), listener.Addr())
	must(t, err)
	a = open(dialling, "aaaa")
	go func() { connected <- dialling.Establish(t.Context(), offer) }()
	accepting, err := listener.Accept()
	must(t, err)
	b = open(accepting, "bbbb")
	must(t, errors.Join(accepting.Establish(t.Context(), offer), <-connected))
	a.peer, b.peer = b, a
	return a, b
}

func (q *quirky) span(at int) verbs.Span {
	return verbs.Span{Bytes: q.memory[at:][:1], Key: q.region.LocalKey()}
}

func (q *quirky) remote(at int) verbs.Remote {
	return verbs.Remote{Address: verbs.Address(q.memory[at:]), Key: q.region.RemoteKey()}
}

func (q *quirky) post(requests ...verbs.Request) {
	chain, err := q.qp.Prepare(requests...)
	must(q.t, errors.Join(err, q.qp.Post(nil, []verbs.Chain{chain})))
}

func (q *quirky) poll() {
	for c, err := range verbs.Completions(q.qp) {
		if q.err = err; err == nil {
			q.polled = append(q.polled, c.ID)
		}
	}
}

func (q *quirky) pollBothUntil(condition func() bool) {
	q.t.Helper()
	for began := time.Now(); !condition(); q.peer.poll() {
		q.poll()
		if time.Since(began) > time.Minute {
			q.t.Fatalf("nothing happened; the errors are %v and %v", q.err, q.peer.err)
		}
	}
}

func (q *quirky) expect(memory string) {
	q.t.Helper()
	if string(q.memory) != memory {
		q.t.Errorf("the memory holds %q, want %q", q.memory, memory)
	}
}

func TestSendPassesOnlyAnUnsignalledRead(t *testing.T) {
	for _, c := range []struct{ quirk, signal, passes bool }{{true, false, true}, {true, true, false}, {false, false, false}} {
		a, b := connectQuirky(t, Options{Quirks: Quirks{SendsPassReads: c.quirk, LocalSink: true}}, verbs.QueueConfig{})
		a.post(&verbs.Read{Work: verbs.Work{Signal: c.signal}, From: b.remote(data), To: a.span(data)},
			&verbs.Send{Work: verbs.Work{ID: 1, Signal: true}, Head: a.span(outbox)})
		a.poll()
		if (len(a.polled) > 0) != c.passes {
			t.Errorf("%+v: before the peer has answered the Read, the completions are %v", c, a.polled)
		}
		a.pollBothUntil(func() bool { return a.memory[data] == 'b' && len(a.polled) > 0 })
	}
}

func TestDataLandsWithTheCompletionThatVouchesForIt(t *testing.T) {
	a, b := connectQuirky(t, Options{Quirks: Quirks{LatePlacement: true, SendsPassReads: true, LocalSink: true}}, verbs.QueueConfig{})
	a.post(&verbs.Read{From: b.remote(data), To: a.span(data)}, &verbs.Write{From: a.span(outbox), To: b.remote(moreData)})
	a.pollBothUntil(func() bool { return len(a.qp.late.reads.bytes) > 0 && len(b.qp.late.writes.bytes) > 0 })
	b.expect("bbbb")

	a.post(&verbs.Send{Work: verbs.Work{ID: 1, Signal: true}, Head: a.span(outbox)})
	a.pollBothUntil(func() bool { return len(a.polled) == 1 && len(b.polled) == 1 })
	b.expect("baba")
	a.expect("aaaa")

	a.post(&verbs.Read{Work: verbs.Work{ID: 2, Signal: true}, From: b.remote(data), To: a.span(moreData)})
	a.pollBothUntil(func() bool { return len(a.polled) == 2 })
	a.expect("aabb")
}

func TestNoInlineSendsWhatTheBufferHoldsLater(t *testing.T) {
	for quirk, want := range map[bool]string{false: "babb", true: "bxbb"} {
		a, b := connectQuirky(t, Options{Quirks: Quirks{NoInline: quirk}}, verbs.QueueConfig{})
		a.post(&verbs.Send{Head: a.span(outbox)})
		a.memory[outbox] = 'x'
		a.pollBothUntil(func() bool { return len(b.polled) > 0 })
		b.expect(want)
	}
}

func TestInvalidationIsRefusedWhereACardWouldRefuseIt(t *testing.T) {
	type1, withType1 := verbs.QueueConfig{Type1Windows: true}, Options{Quirks: Quirks{Type1Windows: true}}
	for name, c := range map[string]struct {
		options Options
		config  verbs.QueueConfig
		local   bool
		want    verbs.Status
	}{
		"no remote invalidation": {Options{Limits: func(l *verbs.Limits) { l.NoRemoteInvalidation = true }}, verbs.QueueConfig{}, false, verbs.RemoteOperation},
		"type 1, by the peer":    {withType1, type1, false, verbs.RemoteAccess},
		"type 1, by its owner":   {withType1, type1, true, verbs.BindFailed},
	} {
		a, b := connectQuirky(t, c.options, c.config)
		w, err := a.qp.NewWindow()
		must(t, err)
		key := w.InitialKey().Next()
		a.post(&verbs.Bind{Window: w, Region: a.region, Bytes: a.memory, Access: verbs.RemoteRead, Key: key}, &verbs.Send{Head: a.span(outbox)})
		a.pollBothUntil(func() bool { return len(b.polled) > 0 })
		if c.local {
			a.post(&verbs.Invalidate{Key: key})
		} else {
			b.post(&verbs.Send{Head: b.span(outbox), Invalidate: key})
		}
		a.pollBothUntil(func() bool { return a.err != nil || len(a.polled) > 0 })
		if failure, ok := errors.AsType[*verbs.WorkError](a.err); !ok || failure.Status != c.want {
			t.Errorf("%s: got %v, want %s", name, a.err, c.want)
		}
	}
}
