package regpool

import "github.com/goiser/goiser/verbs"

// preparedPerSlot is the most requests in one slot's chains, which is a target's on iWARP.
const preparedPerSlot = 9

// Slot is the preallocated work requests of one command, and the buffer for its headers. Queue one step at a time,
// and wait until [Pool.Retire] returns the slot before the next. A Send followed by a SendMore counts as one step.
type Slot struct {
	pool    *Pool
	index   int
	header  verbs.Span
	awaited int // Completions that the slot's queued and posted chains have yet to see.

	key     verbs.Key    // The key that is open for this command alone, or zero.
	unbound bool         // Whether key belongs to a window whose Bind has yet to be queued.
	region  verbs.Region // Behind key, with PerCommand.

	bind       verbs.Bind
	invalidate verbs.Invalidate // Closes a type 2 window.
	write      verbs.Write
	read       verbs.Read
	send       verbs.Send
	// Only an initiator has these.
	more   *verbs.Send
	unbind *verbs.Bind // Closes a type 1 window.

	sendAlone, moreAlone, closeAlone, writeAlone chain
	bindSend, invalidateSend, writeSend, fetch   chain
}

// chain is a prepared list of a slot's requests.
type chain struct {
	// last is the Send or Write that the chain ends with, or nil. The pool decides its signal.
	last     *verbs.Work
	prepared verbs.Chain
	// reportsItself says that the chain has a request which is always signalled.
	reportsItself bool
}

func (s *Slot) build(p *Pool, index int, header verbs.Span, buffers *Memory) (err error) {
	s.pool, s.index, s.header = p, index, header
	own := verbs.Work{ID: firstSlotID + uint64(index), Signal: true}
	s.read.Work, s.invalidate.Work = own, own
	link := func(requests ...verbs.Request) (c chain) {
		for _, request := range requests {
			switch request {
			case &s.read, &s.invalidate, s.unbind:
				c.reportsItself = true
			case &s.send, s.more, &s.write:
				c.last = request.Common()
			}
		}
		if err == nil {
			c.prepared, err = p.qp.Prepare(requests...)
		}
		return c
	}
	s.sendAlone = link(&s.send)
	if buffers == nil || err != nil {
		return err
	}

	windows := p.plan.Strategy.bindsWindows()
	if windows {
		if s.bind.Window, err = p.qp.NewWindow(); err != nil {
			return err
		}
		s.bind.Region, s.bind.Key = buffers.region, s.bind.Window.InitialKey()
	}
	switch p.plan.Strategy {
	case Window:
		s.closeAlone = link(&s.invalidate)
	case Type1Window:
		// An empty Bind must still name a region: the drivers of irdma and mlx4 crash without one.
		s.unbind = &verbs.Bind{Work: own, Window: s.bind.Window, Region: buffers.region, Bytes: buffers.bytes[:0]}
		s.closeAlone = link(s.unbind)
	}
	if p.plan.Role == Initiator {
		s.more = new(verbs.Send)
		s.moreAlone = link(s.more)
		if windows {
			s.bindSend = link(&s.bind, &s.send)
		}
		return err
	}
	s.writeAlone, s.writeSend = link(&s.write), link(&s.write, &s.send)
	if windows {
		s.fetch, s.invalidateSend = link(&s.bind, &s.read), link(&s.invalidate, &s.send)
	} else {
		s.fetch = link(&s.read)
	}
	return err
}

// Index returns the slot's number: 0 for the large slot, and from 1 for the others.
func (s *Slot) Index() int { return s.index }

// Header returns the buffer that the slot's sends start from. Leave it alone while the slot is busy.
func (s *Slot) Header() []byte { return s.header.Bytes }

// Busy reports whether the device may still use the slot's requests and the memory that they name.
func (s *Slot) Busy() bool { return s.awaited > 0 }

// Open lets the peer reach data, which lies in the pool's buffers, from the slot's next Send on.
func (s *Slot) Open(data []byte, access verbs.Access) (verbs.Remote, error) {
	remote := verbs.Remote{Address: verbs.Address(data)}
	switch s.pool.plan.Strategy {
	case Window, Type1Window:
		remote.Key = s.openWindow(data, access)
	case PerCommand:
		if access&verbs.RemoteWrite != 0 {
			access |= verbs.LocalWrite
		}
		region, err := s.pool.domain.Register(data, access)
		if err != nil {
			return verbs.Remote{}, err
		}
		s.region, s.key = region, region.RemoteKey()
		remote.Key = s.key
	default:
		remote.Key = s.pool.data.remote
	}
	return remote, nil
}

func (s *Slot) openWindow(data []byte, access verbs.Access) verbs.Key {
	s.bind.Bytes, s.bind.Access, s.bind.Key = data, access, s.bind.Key.Next()
	s.key, s.unbound = s.bind.Key, true
	return s.key
}

// Invalidated records that the peer has invalidated a key. It returns false if that is not the key of the slot's
// window.
func (s *Slot) Invalidated(key verbs.Key) bool {
	if key != s.key || s.pool.plan.Strategy != Window {
		return false
	}
	s.key = 0
	return true
}

// Shut invalidates the key that an idle slot has open, if any. The key is invalid once the slot is no longer busy.
func (s *Slot) Shut() error {
	if s.key == 0 {
		return nil
	}
	switch s.pool.plan.Strategy {
	case PerCommand:
		return s.deregister()
	case Type1Window: // Unbinding uses up a key too.
		s.bind.Key = s.bind.Key.Next()
		s.unbind.Key = s.bind.Key
	default:
		s.invalidate.Key = s.key
	}
	s.key = 0
	s.pool.queue(s, s.closeAlone, 0)
	return nil
}

func (s *Slot) deregister() error {
	region := s.region
	if region == nil {
		return nil
	}
	s.region, s.key = nil, 0
	return region.Close()
}

// Send queues the first n bytes of the header, followed by data from the pool's buffers. If invalidate is not
// zero, it is a Send with Invalidate for that key of the peer's. Before the Send, it binds a window that Open has
// asked for, or invalidates one that Read has left open.
func (s *Slot) Send(n int, data []byte, invalidate verbs.Key) {
	s.patch(&s.send, s.header.Bytes[:n], data)
	s.send.Invalidate = invalidate
	c := s.sendAlone
	if s.unbound {
		c, s.unbound = s.bindSend, false
	} else if s.key != 0 && s.pool.plan.Role == Target {
		c, s.invalidate.Key, s.key = s.invalidateSend, s.key, 0
	}
	s.pool.queue(s, c, len(data))
}

// SendMore queues an initiator's second message: another part of the header, followed by data.
func (s *Slot) SendMore(header, data []byte) {
	s.patch(s.more, header, data)
	s.pool.queue(s, s.moreAlone, len(data))
}

func (s *Slot) patch(send *verbs.Send, header, data []byte) {
	send.Head, send.Tail = verbs.Span{Bytes: header, Key: s.header.Key}, verbs.Span{}
	if len(data) > 0 {
		send.Tail = s.pool.data.Span(data)
	}
}

// Write queues a target's RDMA Write of at most one chunk.
func (s *Slot) Write(data []byte, to verbs.Remote) {
	s.write.From, s.write.To, s.write.Signal = s.pool.data.Span(data), to, false
	s.pool.queue(s, s.writeAlone, len(data))
}

// WriteAndSend is Write followed by Send, as one linked pair.
func (s *Slot) WriteAndSend(data []byte, to verbs.Remote, n int, invalidate verbs.Key) {
	s.write.From, s.write.To, s.write.Signal = s.pool.data.Span(data), to, false
	s.patch(&s.send, s.header.Bytes[:n], nil)
	s.send.Invalidate = invalidate
	s.pool.queue(s, s.writeSend, len(data))
}

// Read queues a target's RDMA Read of at most one chunk. On iWARP it opens data to the peer, until
// the slot's Send or Shut.
func (s *Slot) Read(data []byte, from verbs.Remote) {
	s.read.From, s.read.To = from, s.pool.data.Span(data)
	switch s.pool.plan.Strategy {
	case Window:
		s.read.To.Key, s.unbound = s.openWindow(data, verbs.RemoteWrite), false
	case Static:
		s.read.To.Key = s.pool.data.remote
	}
	s.pool.queue(s, s.fetch, 0)
}
