//go:build ceph

package rbd

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	librbd "github.com/ceph/go-ceph/rbd"

	"github.com/goiser/goiser/target/backend"
)

const (
	// lease is how long a gateway trusts its last check that it holds the lock. A gateway that takes the lock
	// without a handover waits that long before it does any I/O.
	lease = time.Second
	// handoverTimeout is how long a takeover waits for the active gateway to hand over.
	handoverTimeout = time.Second
	// notifyTimeout is how long the gateways get for any other message.
	notifyTimeout = 3 * time.Second
)

// gateway is an image that this server shares with others.
type gateway struct {
	image
	active    atomic.Bool
	confirmed atomic.Pointer[time.Time] // The latest time at which this gateway is known to have held the lock.

	joining sync.Mutex
	name    string

	// viewMu orders changes to the lock, to the view and to its observers. It is never
	// held while waiting for another gateway.
	viewMu    sync.Mutex
	view      backend.View
	observers []*func(backend.View)

	stop, recheck chan struct{}
	background    sync.WaitGroup
}

// message is what one gateway tells the others. Any message makes them look at
// the state again, and they answer once they have acted on it.
type message struct {
	Yield uint64 `json:"yield,omitzero,string"` // this session is to release the lock
	Note  []byte `json:"note,omitempty"`
}

// notifyObject is the object that gateways watch. Every image has it, it goes
// when the image does, and unlike the header librbd does not watch it.
func (g *gateway) notifyObject() string { return "rbd_id." + g.at.image }

// notify returns the sessions that answered in time.
func (g *gateway) notify(s *session, m message, timeout time.Duration) (answered []uint64, err error) {
	text, err := json.Marshal(m)
	if err != nil {
		return nil, err
	}
	acks, _, err := s.pool.NotifyWithTimeout(g.notifyObject(), text, timeout)
	if err = translate(err); err != nil && !errors.Is(err, syscall.ETIMEDOUT) {
		return nil, fmt.Errorf("cannot reach the other gateways (%w): check that the image still has its name", err)
	}
	for _, ack := range acks {
		answered = append(answered, uint64(ack.NotifierID))
	}
	return answered, nil
}

// handleMessage acts on a message. An error must go unanswered.
func (g *gateway) handleMessage(s *session, text []byte) error {
	var m message
	if err := json.Unmarshal(text, &m); err != nil {
		return err
	}
	g.viewMu.Lock()
	defer g.viewMu.Unlock()
	if m.Yield == s.client {
		g.standBy()
		return translate(s.image.LockRelease())
	}
	if err := g.loadView(s, m.Note); g.active.Load() {
		return err
	}
	return nil // A standby loads the view again before it does any I/O.
}

// loadView reads the lock and then the state, and passes the view to the observers. Because of that order, a new
// holder cannot miss an Update that did not wait for it. The caller holds viewMu.
func (g *gateway) loadView(s *session, note []byte) error {
	began := time.Now()
	h, err := s.holder()
	if err != nil {
		return err
	}
	st, _, err := s.load()
	if err != nil {
		return err
	}
	size, err := s.image.GetSize()
	if err != nil {
		return translate(err)
	}
	self := st.numberOf(s.client)
	if self == 0 {
		return backend.ErrStandby // it has yet to enroll, or has lost its number
	}
	if h.client == s.client {
		g.confirmed.Store(&began)
	}
	g.size.Store(int64(size))
	g.view = backend.View{Servers: len(st.Gateways), Self: self, Active: st.numberOf(h.client), Size: int64(size), Record: st.Record}
	g.publishView(note)
	return nil
}

func (g *gateway) refresh(s *session) error {
	g.viewMu.Lock()
	defer g.viewMu.Unlock()
	return g.loadView(s, nil)
}

func (g *gateway) standBy() {
	g.view.Active = 0
	g.publishView(nil)
}

func (g *gateway) publishView(note []byte) {
	view := g.view
	view.Note = note
	g.active.Store(view.Active != 0 && view.Active == view.Self)
	for _, observe := range g.observers {
		(*observe)(view)
	}
}

func (g *gateway) withinLease() bool { return time.Since(*g.confirmed.Load()) < lease }

// confirm checks that what was just read is not stale. Blocklisting does not ensure that, because librbd answers
// from memory for objects that it believes absent.
func (g *gateway) confirm(s *session) error {
	if g.withinLease() {
		return nil
	}
	h, err := s.holder()
	if err == nil && h.client != s.client {
		return backend.ErrStandby
	}
	return err
}

func (g *gateway) TakeOver() error {
	return g.use(func(s *session) error {
		h, err := g.otherHolder(s)
		if err != nil {
			return err
		}
		if h.client == 0 {
			return g.acquire(s, !g.active.Load())
		}
		answered, err := g.notify(s, message{Yield: h.client}, handoverTimeout)
		silent := !slices.Contains(answered, h.client)
		if err == nil && silent {
			err = s.evict(h)
		}
		if err != nil {
			return err
		}
		return g.acquire(s, silent)
	})
}

var errForeignHolder = errors.New("a Ceph client that is not a gateway has the image's lock: stop it, or see `rbd lock ls`")

// otherHolder returns the other gateway that has the lock, if one has.
func (g *gateway) otherHolder(s *session) (holder, error) {
	h, err := s.holder()
	if err != nil || h.client == 0 || h.client == s.client {
		return holder{}, err
	}
	st, _, err := s.load()
	if err == nil && st.numberOf(h.client) == 0 {
		return holder{}, errForeignHolder
	}
	return h, err
}

// acquire takes the lock, which should be free, and lets the others know. If the last holder may
// not know that it has lost the lock, its lease must run out first, or it could answer a read with
// what this gateway has since overwritten.
func (g *gateway) acquire(s *session, outlastLease bool) error {
	g.viewMu.Lock()
	err := translate(s.image.LockAcquire(librbd.LockModeExclusive))
	if err == nil {
		if outlastLease {
			time.Sleep(lease)
		}
		err = g.loadView(s, nil)
	}
	g.viewMu.Unlock()
	if err != nil {
		return fmt.Errorf("cannot take the image's lock: %w", err)
	}
	s.users.Go(func() { _, _ = g.notify(s, message{}, handoverTimeout) }) // A failure is harmless, since their housekeeping soon sees the change.
	return nil
}

func (g *gateway) Update(change func(record []byte) (next, note []byte, err error)) error {
	return g.use(func(s *session) error {
		var note []byte
		err := s.update(func(st *state) (err error) {
			st.Record, note, err = change(st.Record)
			return err
		})
		if err != nil {
			return err
		}
		if err := g.propagate(s, note); err != nil {
			// It is stored, so this must not read as a refusal that can be retried.
			return errors.New("a change of reservations may not be in force yet: " + err.Error())
		}
		return nil
	})
}

// propagate returns once the active gateway has the stored state, or is no longer active.
func (g *gateway) propagate(s *session, note []byte) error {
	if err := g.refresh(s); err != nil {
		return err
	}
	h, err := g.otherHolder(s)
	if err != nil && !errors.Is(err, errForeignHolder) {
		return err
	}
	answered, err := g.notify(s, message{Note: note}, notifyTimeout)
	if err != nil || h.client == 0 || slices.Contains(answered, h.client) {
		return err
	}
	if err := s.evict(h); err != nil {
		return err
	}
	return g.acquire(s, true)
}
