package iwarp

import (
	"errors"
	"fmt"

	"github.com/goiser/goiser/internal/socket"
	"github.com/goiser/goiser/verbs"
)

type workKind uint8

const (
	sendWork workKind = iota
	writeWork
	readWork
	bindWork
	invalidateWork
)

// work is a request as it was when posted.
type work struct {
	verbs.Work
	kind       workKind
	access     verbs.Access
	key        verbs.Key // To bind or to invalidate.
	head, tail verbs.Span
	remote     verbs.Remote
	window     *window // To bind.
	region     *region

	// Set when the request starts.
	sources [2]*grant
	end     socket.Mark // Where its last byte is in the output.
	waits   bool        // It is a Read that holds up completions until its response has come.
}

// chain is a run of the queue pair's links.
type chain struct {
	start, end uint32
	lastPost   uint64
}

// link is a prepared request, with the parts of a Bind that are fixed.
type link struct {
	request verbs.Request
	window  *window
	region  *region
}

func (q *queuePair) Prepare(requests ...verbs.Request) (verbs.Chain, error) {
	if len(requests) == 0 || len(q.links)+len(requests) > q.config.Prepared {
		return 0, fmt.Errorf("prepare %d requests: a chain needs at least one, and there is room for %d", len(requests), q.config.Prepared-len(q.links))
	}
	start := len(q.links)
	links := q.links[start : start+len(requests)]
	for i, request := range requests {
		l := &links[i]
		*l = link{request: request}
		switch request := request.(type) {
		case *verbs.Send, *verbs.Write, *verbs.Read, *verbs.Invalidate:
		case *verbs.Bind:
			l.window, _ = request.Window.(*window)
			l.region, _ = request.Region.(*region)
			if l.window == nil || l.window.queue != q || l.region == nil {
				return 0, errors.New("prepare a Bind: it needs a window of this queue pair and a region of its domain")
			}
		default:
			return 0, fmt.Errorf("prepare a request: %T is not one of package verbs", request)
		}
	}
	q.links = q.links[:start+len(requests)]
	q.chains = append(q.chains, chain{start: uint32(start), end: uint32(len(q.links))})
	return verbs.Chain(len(q.chains) - 1), nil
}

// Post reports only misuse of the queues. As on a device, a request that fails and a connection
// that is broken are for Poll to report, after the completions that came first.
func (q *queuePair) Post(receives []verbs.Receive, chains []verbs.Chain) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return errQueueClosed
	}
	if q.err != nil {
		return nil
	}
	if err := q.enqueue(receives, chains); err != nil {
		err = fmt.Errorf("post work requests: %w", err)
		q.terminate(localCatastrophe, nil, err)
		return err
	}
	if len(chains) > 0 && !q.quirks.NoInline {
		q.transmit()
	}
	return nil
}

func (q *queuePair) enqueue(receives []verbs.Receive, chains []verbs.Chain) error {
	in, out := &q.in, &q.out
	if int(in.posted-in.freed)+len(receives) > q.config.Receives {
		return fmt.Errorf("%w: it holds %d receives", verbs.ErrQueueFull, q.config.Receives)
	}
	for i := range receives {
		place := in.posted
		if q.config.AnyReceive {
			place -= in.opened
		}
		*in.receives.at(place) = receives[i]
		in.posted++
	}
	if len(chains) > 0 && q.conn == nil {
		return errNotEstablished
	}
	q.posts++
	if out.freed == out.posted && out.reads.Len() == 0 {
		// An empty ring starts over, so that a shallow queue stays in a few cache lines.
		out.posted, out.started, out.done, out.signalled, out.freed = 0, 0, 0, 0, 0
	}
	for _, name := range chains {
		if int(name) >= len(q.chains) || q.chains[name].lastPost == q.posts {
			return fmt.Errorf("chain %d is unknown or given twice", name)
		}
		c := &q.chains[name]
		c.lastPost = q.posts
		links := q.links[c.start:c.end]
		if int(out.posted-out.freed)+len(links) > q.config.Sends {
			return fmt.Errorf("%w: it holds %d requests, each until a signalled completion is polled", verbs.ErrQueueFull, q.config.Sends)
		}
		out.makeRoom(len(links))
		for i := range links {
			out.requests.at(out.posted).load(&links[i])
			out.posted++
		}
	}
	return nil
}

func (w *work) load(l *link) {
	*w = work{}
	switch r := l.request.(type) {
	case *verbs.Send:
		w.kind, w.Work, w.head, w.tail, w.key = sendWork, r.Work, r.Head, r.Tail, r.Invalidate
	case *verbs.Write:
		w.kind, w.Work, w.head, w.remote = writeWork, r.Work, r.From, r.To
	case *verbs.Read:
		w.kind, w.Work, w.head, w.remote = readWork, r.Work, r.To, r.From
	case *verbs.Bind:
		w.kind, w.Work, w.head.Bytes, w.key, w.access = bindWork, r.Work, r.Bytes, r.Key, r.Access
		w.window, w.region = l.window, l.region
	case *verbs.Invalidate:
		w.kind, w.Work, w.key = invalidateWork, r.Work, r.Key
	}
}
