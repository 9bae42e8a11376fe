package target

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/verbs"
)

// The reasons for which one connection ends another.
var (
	errReplaced     = errors.New("a new login took over the session; if that was another host, give each its own initiator name")
	errLoginEvicted = fmt.Errorf("%d connections were waiting to log in, and this one was slow", maxLogins)
	errEnded        = errors.New("an administrator ended the session")
	errColdReset    = errors.New("an initiator asked for a cold reset of the target")
)

// sessionKey names an I_T nexus, by folded names.
type sessionKey struct {
	target, initiator string
	isid              [6]byte
}

// awaitLoginPlace waits until fewer than maxLogins connections are logging in, and counts one more. It returns
// false if the server stops first. While it waits, it ends connections that have been slow to log in, so that
// they cannot keep others out. It spares them for as long as other logins succeed, because when many hosts log
// in at once every login is slow.
func (s *Server) awaitLoginPlace() bool {
	for !s.stopping.Load() {
		select {
		case s.logins <- struct{}{}:
			return true
		case now := <-time.After(acceptPause):
			limit := now.Add(-busyLoginTimeout)
			s.endEach(errLoginEvicted, func(c *connection) bool {
				return c.session == nil && c.since.Before(limit) && s.lastLogin.Before(limit)
			})
		}
	}
	return false
}

// endEach ends the connections that match. It calls match under the server's lock.
func (s *Server) endEach(cause error, match func(*connection) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.connections {
		if match(c) {
			c.end(cause)
		}
	}
}

func (s *Server) add(c *connection) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.connections[c] = struct{}{}
}

// register gives a connection that has authenticated its session. An older session with the same key is ended
// first, which RFC 7143 calls session reinstatement.
func (s *Server) register(ctx context.Context, c *connection) error {
	for {
		old, err := s.tryRegister(c)
		if old == nil {
			return err
		}
		old.end(errReplaced)
		select {
		case <-old.gone:
		case <-ctx.Done():
			return refuse(iscsi.LoginUnavailable, "the session that this one replaces has not ended yet")
		}
	}
}

func (s *Server) tryRegister(c *connection) (old *connection, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	current := s.catalog.Load()
	target := current.byName[c.key.target]
	granted := s.admit(target, c.peer)
	switch {
	case s.ctx.Err() != nil:
		return nil, refuse(iscsi.LoginUnavailable, "%v", errStopped)
	case granted == nil:
		return nil, refuse(iscsi.LoginForbidden, "access was revoked during the login")
	case s.sessions[c.key] != nil:
		return s.sessions[c.key], nil
	case len(s.sessions) >= maxSessions:
		return nil, refuse(iscsi.LoginNoResources, "the limit of %d sessions is reached", maxSessions)
	}
	c.catalog, c.session = current, newSession(c, target.Name, granted)
	s.sessions[c.key], s.lastLogin = c, time.Now()
	s.lastSession++
	c.session.id = s.lastSession
	<-s.logins
	return nil, nil
}

// EndSession cuts the connection of the session with a [SessionStatus.ID], and reports whether there was
// one. Its commands are aborted, and its initiator may log in again. It returns once the session has left
// [Server.Status].
func (s *Server) EndSession(id uint64) (found bool) {
	c := s.findSession(id)
	if c == nil {
		return false
	}
	c.end(errEnded)
	<-c.gone
	return true
}

// findSession returns the connection of the session with an ID, or nil.
func (s *Server) findSession(id uint64) *connection {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.sessions {
		if c.session.id == id {
			return c
		}
	}
	return nil
}

func (s *Server) hasSession(key sessionKey) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sessions[key] != nil
}

// newTSIH returns a session handle, which is never zero.
func (s *Server) newTSIH() uint16 {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastTSIH = max(s.lastTSIH+1, 1)
	return s.lastTSIH
}

// remove forgets a connection whose transport is closed, and records why it ended.
func (s *Server) remove(c *connection, cause error) {
	c.end(nil)
	c.logEnd(cause)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.connections, c)
	if c.session != nil {
		delete(s.sessions, c.key)
		if errors.Is(cause, errLoggedOut) {
			delete(s.lostLUNs, c.key)
		}
		c.session.addTrafficTo(s.pastTraffic)
		s.creditEnded(c.session)
	} else {
		<-s.logins
	}
	if refused, ok := errors.AsType[*refusal](cause); ok {
		s.loginFailures[refused.status.String()]++
	}
	if _, ok := errors.AsType[*verbs.WorkError](cause); ok {
		s.rdmaErrors++
	}
	close(c.gone)
}

func (c *connection) logEnd(cause error) {
	level, message := zap.WarnLevel, "connection ended"
	orderly := errors.Is(cause, errLoggedOut) || errors.Is(cause, errStopped) || errors.Is(cause, errRedirected)
	hungUp := errors.Is(cause, io.EOF) || errors.Is(cause, verbs.ErrDisconnected) || errors.Is(cause, unix.ECONNRESET)
	if _, refused := errors.AsType[*refusal](cause); refused {
		message = "login refused"
	}
	switch {
	case c.session == nil && (orderly || hungUp):
		level = zap.DebugLevel // Health probes do this all day.
	case c.session != nil && orderly:
		level, message = zap.InfoLevel, "session ended"
	case c.session != nil:
		message = "session lost"
	}
	if errors.Is(cause, io.EOF) {
		cause = verbs.ErrDisconnected
	}
	c.log(level, message, zap.NamedError("reason", cause))
}
