package target

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/reactor"
	"github.com/goiser/goiser/iser"
)

var (
	errLoggedOut    = errors.New("the initiator logged out")
	errRevoked      = errors.New("a change took away the initiator's access, the secret that it logged in with, or its portal")
	errLoginTimeout = fmt.Errorf("no login within %v", loginTimeout)
)

// connection is one initiator's link to the server. One goroutine at a time owns it; others may
// only call end, wake the member, and read session under the server's lock.
type connection struct {
	server        *Server
	transport     Transport
	local, remote netip.AddrPort
	since         time.Time

	ctx    context.Context
	end    context.CancelCauseFunc
	gone   chan struct{} // Closed once it has left the registry.
	member *reactor.Member

	mover    iscsi.TargetMover
	terms    iser.Terms
	capacity iscsi.Capacity
	sequence iscsi.Sequence
	params   iscsi.Params
	catalog  *catalog // The latest catalog that its access has been checked against.

	login   *login   // Nil once login has ended.
	session *session // Nil during login, and for a discovery session.
	peer    peer
	key     sessionKey
	cid     uint16
	text    textExchange

	immediates int          // Requests outside the window that are not yet answered.
	reply      iscsi.Header // Space to build a reply in, because a local variable would escape to the heap.

	now      time.Time // The start of this turn.
	deadline time.Time // When housekeeping is next due.
	retry    time.Time // When to try the throttled commands again. Zero if there are none.

	// Once the PDU in finalSlot has been sent, the connection ends with finalCause.
	finalSlot  iscsi.Slot
	finalCause error

	cause error // Why it has ended, once it has.
}

// serve takes a connection through its handshake and its login, and gives its session to a reactor. The caller
// has put a token in s.logins for it, and added it to s.running.
func (s *Server) serve(a incoming) {
	c := &connection{
		server: s, remote: a.RemoteAddr(), since: time.Now(),
		gone: make(chan struct{}), member: reactor.NewMember(), finalSlot: iscsi.NoSlot,
	}
	c.ctx, c.end = context.WithCancelCause(s.ctx)
	context.AfterFunc(c.ctx, c.member.Wake)
	s.add(c)
	if err := c.open(a); err != nil {
		s.remove(c, err)
		s.running.Done()
		return
	}
	err := reactor.RunAlone(c.member, c)
	if err == nil && c.cause == nil {
		if err = s.reactors.Add(c.member, c.session, c.node()); err == nil {
			return
		}
	}
	c.cause = cmp.Or(c.cause, err)
	c.close()
}

// node returns the NUMA node of the connection's RDMA device.
func (c *connection) node() int {
	if c.transport != ISER {
		return reactor.AnyNode
	}
	return c.terms.NUMANode
}

func (c *connection) open(a incoming) error {
	c.deadline = c.since.Add(loginTimeout)
	ctx, cancel := context.WithDeadlineCause(c.ctx, c.deadline, errLoginTimeout)
	defer cancel()
	select {
	case <-c.server.prepared:
	case <-ctx.Done(): // The handshake then fails, and closes what has arrived.
	}
	if err := a.handshake(ctx, c); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	c.peer = peer{address: c.remote.Addr(), loopback: c.local.Addr().IsLoopback()}
	c.capacity, c.params, c.catalog = c.mover.Capacity(), iscsi.LoginParams(), c.server.catalog.Load()
	c.login = &login{connection: c, negotiation: iscsi.NewNegotiation(iscsi.BaseWishes())}
	c.mover.Attach(c, &c.sequence)
	return nil
}

// checkForChanges acts on what other goroutines have asked for: an end, a shutdown or a change of access.
func (c *connection) checkForChanges() error {
	if c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	if c.server.stopping.Load() {
		if c.session == nil {
			return errStopped
		}
		c.session.askForLogout()
	}
	return c.applyAccessChanges()
}

func (c *connection) housekeeping() error {
	switch {
	case c.login != nil:
		return cmp.Or(c.finalCause, errLoginTimeout)
	case c.session == nil:
		return fmt.Errorf("a discovery session may last %v", discoveryTimeout)
	}
	return c.session.housekeeping()
}

// closeAfter makes the PDU that is about to be sent in slot the connection's last.
func (c *connection) closeAfter(slot iscsi.Slot, cause error) {
	c.finalSlot, c.finalCause = slot, cause
}

// Backlog implements [iscsi.Backlogger].
func (c *connection) Backlog() int {
	if c.session == nil {
		return 0
	}
	return c.session.nexus.Channel().Backlog()
}

func (c *connection) log(level zapcore.Level, message string, fields ...zap.Field) {
	c.server.peerLog.Log(level, message, append(c.logFields(), fields...)...)
}

// logFields says who is at the other end, as far as that is known.
func (c *connection) logFields() []zap.Field {
	about := []zap.Field{zap.Stringer("peer", c.remote)}
	for _, known := range [][2]string{{"transport", string(c.transport)}, {"initiator", c.peer.name}, {"target", c.key.target}} {
		if known[1] != "" {
			about = append(about, zap.String(known[0], known[1]))
		}
	}
	return about
}
