//go:build ceph

package rbd

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goiser/goiser/target/backend"
)

func (g *gateway) Join(name string, observe func(backend.View)) (leave func(), err error) {
	forget := func() {
		g.viewMu.Lock()
		defer g.viewMu.Unlock()
		g.observers = slices.DeleteFunc(g.observers, func(o *func(backend.View)) bool { return o == &observe })
	}
	err = withTimeout(func() error {
		if err := g.start(name); err != nil {
			return err
		}
		g.viewMu.Lock()
		defer g.viewMu.Unlock()
		g.observers = append(g.observers, &observe)
		observe(g.view)
		return nil
	}, forget)
	if err != nil {
		return nil, fmt.Errorf("cannot join the gateways of RBD image %q: %w", g.at.image, err)
	}
	// While the cluster stalls, viewMu stays locked and no observer is called, so leave may time out safely.
	return func() { _ = withTimeout(func() error { forget(); return nil }, func() {}) }, nil
}

// start enrolls the gateway, the first time that it is called.
func (g *gateway) start(name string) error {
	g.joining.Lock()
	defer g.joining.Unlock()
	if g.name != "" {
		return nil
	}
	return g.use(func(s *session) error {
		w, err := g.enroll(s, name, true)
		if err == nil {
			g.name = name
			g.background.Go(func() { g.housekeeping(w) })
		}
		return err
	})
}

// enroll makes a session one of the gateways. A gateway that is starting becomes active unless another is. One
// that rejoins after an eviction stays a standby until an initiator asks it to take over, unless it is the only
// gateway.
func (g *gateway) enroll(s *session, name string, starting bool) (w *watch, err error) {
	if w, err = g.watch(s); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			w.end()
		}
	}()
	h, err := s.holder()
	if err != nil {
		return w, err
	}
	st, _, err := s.load()
	if err != nil {
		return w, err
	}
	running, err := g.notify(s, message{}, notifyTimeout)
	if err != nil {
		return w, err
	}
	// A free lock may be one that a running gateway has just broken.
	outlastLease := slices.ContainsFunc(running, func(client uint64) bool { return client != s.client })
	if n := st.numberOf(h.client); n > 0 && !slices.Contains(running, h.client) && (starting || st.Gateways[n-1].Name == name) {
		if err := s.evict(h); err != nil {
			return w, err
		}
		h, outlastLease = holder{}, st.Gateways[n-1].Name != name // Its own former session does no I/O.
	}
	if err := s.update(func(next *state) error {
		err := next.enroll(member{name, s.client}, running)
		st = *next
		return err
	}); err != nil {
		return w, err
	}
	if h.client == 0 && (starting || len(st.Gateways) == 1) && g.acquire(s, outlastLease) == nil { // Another gateway may take the lock first.
		return w, nil
	}
	return w, g.refresh(s)
}

// watch subscribes a session to the other gateways' messages.
func (g *gateway) watch(s *session) (*watch, error) {
	accept := func(sender uint64, text []byte) bool { return sender == s.client || g.handleMessage(s, text) == nil }
	return startWatch(s, g.notifyObject(), accept, g.requestRecheck)
}

func (g *gateway) requestRecheck() {
	select {
	case g.recheck <- struct{}{}:
	default:
	}
}

// housekeeping renews the lease, notices a new size, and replaces a lost watch or session.
func (g *gateway) housekeeping(w *watch) {
	ticker := time.NewTicker(lease / 2)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-g.recheck:
		case <-g.stop:
			if w != nil {
				w.end()
			}
			return
		}
		err := g.use(func(s *session) (err error) {
			if w, err = g.rewatch(s, w); err != nil {
				return err
			}
			return g.refresh(s)
		})
		if err == nil {
			continue
		}
		g.viewMu.Lock()
		g.standBy() // Without the state it cannot enforce the reservations.
		g.viewMu.Unlock()
		if errors.Is(err, backend.ErrStandby) {
			w = g.rejoin(w)
		}
	}
}

// rewatch replaces a watch that the cluster has dropped.
func (g *gateway) rewatch(s *session, w *watch) (*watch, error) {
	if w != nil {
		if w.connected() {
			return w, nil
		}
		w.end()
	}
	return g.watch(s)
}

// rejoin replaces the session. After a failure there is none, and housekeeping tries again.
func (g *gateway) rejoin(old *watch) (w *watch) {
	if old != nil {
		old.end()
	}
	g.disconnect()
	if g.connect() != nil {
		return nil
	}
	err := g.use(func(s *session) (err error) {
		w, err = g.enroll(s, g.name, false)
		return err
	})
	if err != nil {
		g.disconnect()
		return nil
	}
	return w
}

func (g *gateway) Close() error {
	close(g.stop)
	return withTimeout(func() error {
		g.joining.Lock()
		defer g.joining.Unlock()
		g.background.Wait()
		g.disconnect()
		return nil
	}, func() {})
}
