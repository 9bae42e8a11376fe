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
	// lease is how long a gateway relies on having seen itself hold the lock. One that takes the
	// lock without a handover lets that long pass before it does any I/O.
	lease = time.Second
	// handoverTime is how long a takeover waits for the active gateway to hand over.
	handoverTime = time.Second
	// answerTime is how long the gateways get for any other message.
	answerTime = 3 * time.Second
)

// gateway is an image that this server shares with others.
type gateway struct {
	image
	active    atomic.Bool
	confirmed atomic.Pointer[time.Time] // the lock was this gateway's then, or later

	joining sync.Mutex
	name    string

	// turn orders changes to the lock, to the view and to its observers. It is never
	// held while waiting for another gateway.
	turn      sync.Mutex
	view      backend.View
	observers []*func(backend.View)

	stop, doubt chan struct{}
	keeper      sync.WaitGroup
}

// message is what one gateway tells the others. Any message makes them look at
// the state again, and they answer once they have acted on it.
type message struct {
	Yield uint64 `json:"yield,omitzero,string"` // this session is to release the lock
	Note  []byte `json:"note,omitempty"`
}

// meetingPoint is the object that gateways watch. Every image has it, it goes
// when the image does, and unlike the header librbd does not watch it.
func (g *gateway) meetingPoint() string { return "rbd_id." + g.at.image }

// tell returns the sessions that answered in time.
func (g *gateway) tell(s *session, m message, timeout time.Duration) (answered []uint64, err error) {
	text, err := json.Marshal(m)
	if err != nil {
		return nil, err
	}
	acks, _, err := s.pool.NotifyWithTimeout(g.meetingPoint(), text, timeout)
	if err = translate(err); err != nil && !errors.Is(err, syscall.ETIMEDOUT) {
		return nil, fmt.Errorf("cannot reach the other gateways (%w): check that the image still has its name", err)
	}
	for _, ack := range acks {
		answered = append(answered, uint64(ack.NotifierID))
	}
	return answered, nil
}

// hear acts on a message. An error must go unanswered.
func (g *gateway) hear(s *session, text []byte) error {
	var m message
	if err := json.Unmarshal(text, &m); err != nil {
		return err
	}
	g.turn.Lock()
	defer g.turn.Unlock()
	if m.Yield == s.client {
		g.standBy()
		return translate(s.image.LockRelease())
	}
	if err := g.look(s, m.Note); g.active.Load() {
		return err
	}
	return nil // a standby looks again before it does any I/O
}

// look reads the lock and then the state, and shows them to the observers. In that
// order, a new holder cannot miss an Update that did not wait for it. The caller
// has the turn.
func (g *gateway) look(s *session, note []byte) error {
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
	g.show(note)
	return nil
}

func (g *gateway) refresh(s *session) error {
	g.turn.Lock()
	defer g.turn.Unlock()
	return g.look(s, nil)
}

func (g *gateway) standBy() {
	g.view.Active = 0
	g.show(nil)
}

func (g *gateway) show(note []byte) {
	view := g.view
	view.Note = note
	g.active.Store(view.Active != 0 && view.Active == view.Self)
	for _, observe := range g.observers {
		(*observe)(view)
	}
}

func (g *gateway) withinLease() bool { return time.Since(*g.confirmed.Load()) < lease }

// confirm checks that what was just read is not stale. Blocklisting does not see
// to that, because librbd answers from memory for objects that it believes absent.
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
		h, err := g.rival(s)
		if err != nil {
			return err
		}
		if h.client == 0 {
			return g.acquire(s, !g.active.Load())
		}
		answered, err := g.tell(s, message{Yield: h.client}, handoverTime)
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

// rival returns the other gateway that has the lock, if one has.
func (g *gateway) rival(s *session) (holder, error) {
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
	g.turn.Lock()
	err := translate(s.image.LockAcquire(librbd.LockModeExclusive))
	if err == nil {
		if outlastLease {
			time.Sleep(lease)
		}
		err = g.look(s, nil)
	}
	g.turn.Unlock()
	if err != nil {
		return fmt.Errorf("cannot take the image's lock: %w", err)
	}
	s.users.Go(func() { _, _ = g.tell(s, message{}, handoverTime) }) // they would soon see it anyway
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
		if err := g.spread(s, note); err != nil {
			// It is stored, so this must not read as a refusal that can be retried.
			return errors.New("a change of reservations may not be in force yet: " + err.Error())
		}
		return nil
	})
}

// spread returns once the active gateway has the stored state, or is no longer active.
func (g *gateway) spread(s *session, note []byte) error {
	if err := g.refresh(s); err != nil {
		return err
	}
	h, err := g.rival(s)
	if err != nil && !errors.Is(err, errForeignHolder) {
		return err
	}
	answered, err := g.tell(s, message{Note: note}, answerTime)
	if err != nil || h.client == 0 || slices.Contains(answered, h.client) {
		return err
	}
	if err := s.evict(h); err != nil {
		return err
	}
	return g.acquire(s, true)
}
