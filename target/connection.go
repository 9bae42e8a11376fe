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
	errRevoked      = errors.New("a change took away the initiator's access, or its portal")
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
	catalog  *catalog // The latest that it has been checked against.

	login   *login   // Nil once login has ended.
	session *session // Nil until then, and for discovery.
	caller  caller
	key     sessionKey
	cid     uint16
	text    textExchange

	immediates int          // Requests outside the window that are not yet answered.
	reply      iscsi.Header // Scratch: a local would escape to the heap.

	now      time.Time // The start of this turn.
	deadline time.Time // When chores are next due.
	retry    time.Time // When a command that waits for a limit next asks to pass. Zero if none waits.

	// Once lastWord is on the wire, the connection ends with parting.
	lastWord iscsi.Slot
	parting  error

	cause error // Why it has ended, once it has.
}

// serve takes a connection through its handshake and its login, and gives its session to a reactor.
// The caller has taken a login place for it, and counted it as running.
func (s *Server) serve(a arrival) {
	c := &connection{
		server: s, remote: a.RemoteAddr(), since: time.Now(),
		gone: make(chan struct{}), member: reactor.NewMember(), lastWord: iscsi.NoSlot,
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

func (c *connection) open(a arrival) error {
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
	c.caller = caller{address: c.remote.Addr(), loopback: c.local.Addr().IsLoopback()}
	c.capacity, c.params, c.catalog = c.mover.Capacity(), iscsi.LoginParams(), c.server.catalog.Load()
	c.login = &login{connection: c, negotiation: iscsi.NewNegotiation(iscsi.BaseWishes())}
	c.mover.Attach(c, &c.sequence)
	return nil
}

// heed looks at what other goroutines may have changed.
func (c *connection) heed() error {
	if c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	if c.server.draining.Load() {
		if c.session == nil {
			return errStopped
		}
		c.session.askForLogout()
	}
	return c.followAccess()
}

func (c *connection) chores() error {
	switch {
	case c.login != nil:
		return cmp.Or(c.parting, errLoginTimeout)
	case c.session == nil:
		return fmt.Errorf("a discovery session may last %v", discoveryTimeout)
	}
	return c.session.chores()
}

// partWith makes the PDU that is about to be sent in slot the connection's last.
func (c *connection) partWith(slot iscsi.Slot, cause error) { c.lastWord, c.parting = slot, cause }

// Released implements [iscsi.Events].
func (c *connection) Released(slot iscsi.Slot) {
	if slot == c.lastWord {
		c.end(c.parting)
		if errors.Is(c.parting, errColdReset) && len(c.session.grant.readOnly) == 0 { // A reader must not end the writers' sessions.
			c.server.endEach(errColdReset, func(other *connection) bool { return other.session != nil && other.key.target == c.key.target })
		}
	}
	if c.session != nil {
		c.session.released(slot)
	}
}

// Backlog implements [iscsi.Backlogger].
func (c *connection) Backlog() int {
	if c.session == nil {
		return 0
	}
	return c.session.nexus.Channel().Backlog()
}

// DataReceived implements [iscsi.TargetEvents].
func (c *connection) DataReceived(slot iscsi.Slot) { c.session.start(c.session.tasks[slot]) }

// PieceSent implements [iscsi.PieceEvents].
func (c *connection) PieceSent(slot iscsi.Slot) { c.session.start(c.session.tasks[slot]) }

// Recalled implements [iscsi.RecallEvents].
func (c *connection) Recalled(slot iscsi.Slot) { c.session.returnData(c.session.tasks[slot]) }

// DataLost implements [iscsi.TargetEvents].
func (c *connection) DataLost(slot iscsi.Slot) { c.session.loseData(c.session.tasks[slot]) }

func (c *connection) log(level zapcore.Level, message string, fields ...zap.Field) {
	c.server.peerLog.Log(level, message, append(c.logFields(), fields...)...)
}

// logFields says who is at the other end, as far as that is known.
func (c *connection) logFields() []zap.Field {
	about := []zap.Field{zap.Stringer("peer", c.remote)}
	for _, known := range [][2]string{{"transport", string(c.transport)}, {"initiator", c.caller.name}, {"target", c.key.target}} {
		if known[1] != "" {
			about = append(about, zap.String(known[0], known[1]))
		}
	}
	return about
}
