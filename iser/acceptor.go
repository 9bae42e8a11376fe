package iser

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
)

const (
	sharedBuffers  = 64 << 20 // Per device.
	privateBuffers = 5 << 20  // Per connection, where buffers cannot be shared.
	// reserveShare divides pinned buffers: 1/reserveShare of them is the arena's reserve, which stalled disks
	// cannot use up.
	reserveShare = 4

	// These divide the limit on locked memory. 1/sharedShare of it goes to all shared buffers, 1/privateShare to
	// one connection's private buffers, and 1/sessionShare to its receives. The usual 8 MiB then serves about ten
	// sessions.
	sharedShare  = 2
	privateShare = 8
	sessionShare = 24
)

// Acceptor makes the target's ends of connections, and holds the data buffers that they share. It is
// safe for concurrent use.
type Acceptor struct {
	// HugePages asks for huge pages under the data buffers. Set it before the first Accept.
	HugePages bool

	commands     int
	lockedMemory int

	mu      sync.Mutex
	domains map[verbs.Device]*bufferDomain
	arenas  map[string]*arena.Arena // By device name. They outlive the domains that register them.
}

// NewAcceptor returns an Acceptor whose sessions have up to commands in flight each.
func NewAcceptor(commands int) *Acceptor {
	return &Acceptor{
		commands: commands, lockedMemory: arena.LockLimit(),
		domains: map[verbs.Device]*bufferDomain{}, arenas: map[string]*arena.Arena{},
	}
}

// Accept answers a connection request. Until it is enabled, the connection holds only what a login
// needs. It owns the endpoint, even when it fails.
func (a *Acceptor) Accept(ctx context.Context, endpoint verbs.Endpoint) (Target, Terms, error) {
	t := &target{link: link{endpoint: endpoint}, tasks: make([]targetTask, 1)}
	if err := a.accept(ctx, t); err != nil {
		_ = t.Close() // The first error is the one to report.
		return nil, Terms{}, err
	}
	return t, Terms{Plan: t.plan, RemoteInvalidation: t.invalidates, NUMANode: t.node}, nil
}

func (a *Acceptor) accept(ctx context.Context, t *target) error {
	device, peer := t.endpoint.Device(), t.endpoint.Peer()
	limits := device.Limits()
	plan, err := a.plan(device)
	if err != nil {
		return err
	}
	t.freeReads = min(peer.ReadsIn, limits.MaxReadsOut)
	if t.freeReads < 1 {
		return errors.New("the initiator serves no RDMA Reads, which writes need; set its responder resources to 1 or more")
	}
	t.invalidates = plan.RemoteInvalidation && offersInvalidation(peer.PrivateData)
	if t.bufferDomain, err = a.join(device, plan); err != nil {
		return err
	}
	if err := t.open(t.endpoint, t.bufferDomain.domain, plan); err != nil {
		return err
	}
	if err := t.growRing(loginReceives); err != nil {
		return err
	}
	return t.endpoint.Establish(ctx, verbs.Offer{
		PrivateData: privateData(t.invalidates),
		ReadsOut:    t.freeReads,
		ReadsIn:     min(peer.ReadsOut, limits.MaxReadsIn),
	})
}

func (a *Acceptor) plan(device verbs.Device) (regpool.Plan, error) {
	return regpool.PlanFor(device, regpool.Needs{Role: regpool.Target, Commands: a.commands, LockedMemory: a.lockedMemory / sessionShare})
}

// Retain keeps a device's shared buffers registered while it has no connection, until release is
// called. The caller keeps an endpoint on the device open for that long. Retain refuses a device that
// cannot serve as a target, and registers nothing: see [Acceptor.RegisterBuffers].
func (a *Acceptor) Retain(device verbs.Device) (release func() error, err error) {
	plan, err := a.plan(device)
	if err != nil {
		return nil, err
	}
	s, err := a.join(device, plan)
	if err != nil {
		return nil, err
	}
	return s.leave, nil
}

// RegisterBuffers registers the shared buffers of every device that is retained or has a connection,
// so that no login waits for that. Retain all devices first, so that they divide locked memory evenly.
func (a *Acceptor) RegisterBuffers() (err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, s := range a.domains {
		err = errors.Join(err, s.register())
	}
	return err
}

// CheckLockedMemory refuses a limit under which an RDMA device could serve no session. If the limit
// makes sessions smaller than usual, note says so.
func (a *Acceptor) CheckLockedMemory() (note string, err error) {
	const least, remedy = sharedShare * arena.MaxBuffer, "raise it with ulimit -l, or LimitMEMLOCK= under systemd"
	switch {
	case a.lockedMemory < least:
		return "", fmt.Errorf("%w: the limit is %d KiB and iSER needs %d KiB; %s", verbs.ErrLockedMemory, a.lockedMemory>>10, least>>10, remedy)
	case a.lockedMemory < sharedShare*sharedBuffers:
		return fmt.Sprintf("locked memory is limited to %d KiB, so iSER gets fewer buffers and shorter queues; %s", a.lockedMemory>>10, remedy), nil
	}
	return "", nil
}

// Lent returns the number of bytes of shared buffers that are on loan.
func (a *Acceptor) Lent() (bytes int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, buffers := range a.arenas {
		bytes += buffers.Lent()
	}
	return bytes
}

// Close frees the buffers. Every connection must be closed, and every device released.
func (a *Acceptor) Close() (err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.domains) > 0 {
		panic("iser: an acceptor was closed before its connections")
	}
	for name, buffers := range a.arenas {
		err = errors.Join(err, arena.Unmap(buffers.Memory()))
		delete(a.arenas, name)
	}
	return err
}
