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
	privateBuffers = 4 << 20  // Per connection, where buffers cannot be shared.

	// The parts of a limit on locked memory that go to shared buffers, to one connection's private
	// buffers, and to its receives. The usual 8 MiB then serves about ten sessions.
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

	mu     sync.Mutex
	sites  map[verbs.Device]*site
	arenas map[string]*arena.Arena // By device name. They outlive the sites that register them.
}

// NewAcceptor returns an Acceptor whose sessions have up to commands in flight each.
func NewAcceptor(commands int) *Acceptor {
	return &Acceptor{
		commands: commands, lockedMemory: arena.LockLimit(),
		sites: map[verbs.Device]*site{}, arenas: map[string]*arena.Arena{},
	}
}

// Accept answers a connection request. Until it is enabled, the connection holds only what a login
// needs. It owns the endpoint, even when it fails.
func (a *Acceptor) Accept(ctx context.Context, endpoint verbs.Endpoint) (Target, Terms, error) {
	t := &target{link: link{endpoint: endpoint}, tasks: make([]targetTask, 1)}
	if err := a.accept(ctx, t); err != nil {
		_ = t.Close() // The cause is the better error.
		return nil, Terms{}, err
	}
	return t, Terms{Plan: t.plan, RemoteInvalidation: t.invalidates}, nil
}

func (a *Acceptor) accept(ctx context.Context, t *target) error {
	device, peer := t.endpoint.Device(), t.endpoint.Peer()
	limits := device.Limits()
	plan, err := regpool.NewPlan(limits, regpool.Needs{
		Role: regpool.Target, Commands: a.commands, LockedMemory: a.lockedMemory / sessionShare,
	})
	if err != nil {
		return err
	}
	if t.freeReads = min(peer.ReadsIn, limits.MaxReadsOut); t.freeReads < 1 {
		return errors.New("the initiator serves no RDMA Reads, which writes need; set its responder resources to 1 or more")
	}
	// Send with Invalidate is optional. A device that has windows surely has it too.
	t.invalidates = offersInvalidation(peer.PrivateData) && limits.MaxWindows > 0
	if t.site, err = a.join(device, plan.Strategy == regpool.Static); err != nil {
		return err
	}
	if err := t.open(t.endpoint, t.site.domain, plan); err != nil {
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

// Close frees the buffers. Every connection must be closed.
func (a *Acceptor) Close() (err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.sites) > 0 {
		panic("iser: an acceptor was closed before its connections")
	}
	for name, buffers := range a.arenas {
		err = errors.Join(err, arena.Unmap(buffers.Memory()))
		delete(a.arenas, name)
	}
	return err
}

// site is a protection domain with the data buffers registered in it. It ends with its last
// connection, so that an idle target pins nothing and a device can be removed.
type site struct {
	acceptor *Acceptor
	device   verbs.Device
	domain   verbs.Domain
	private  bool // Whether it is one connection's, because its peer can reach all of its buffers.

	// The acceptor's lock guards these. The last two are set once.
	users   int
	arena   *arena.Arena
	buffers *regpool.Memory
}

func (a *Acceptor) join(device verbs.Device, private bool) (*site, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	s := a.sites[device]
	if s == nil {
		domain, err := device.NewDomain()
		if err != nil {
			return nil, err
		}
		s = &site{acceptor: a, device: device, domain: domain, private: private}
		if !private {
			a.sites[device] = s
		}
	}
	s.users++
	return s, nil
}

// register returns the site's buffers, which the first session to log in pins.
func (s *site) register(plan regpool.Plan) (_ *regpool.Memory, err error) {
	a := s.acceptor
	a.mu.Lock()
	defer a.mu.Unlock()
	if s.arena == nil {
		if s.arena, err = a.arenaFor(s); err != nil {
			return nil, err
		}
	}
	if s.buffers == nil {
		s.buffers, err = regpool.Register(s.domain, s.arena.Memory(), plan)
	}
	return s.buffers, err
}

func (a *Acceptor) arenaFor(s *site) (*arena.Arena, error) {
	size, share := sharedBuffers, sharedShare
	if s.private {
		size, share = privateBuffers, privateShare
	} else if known := a.arenas[s.device.Name()]; known != nil {
		return known, nil
	}
	limits := s.device.Limits()
	if limits.PinsMemory {
		size = max(min(size, a.lockedMemory/share)/arena.MaxBuffer, 1) * arena.MaxBuffer
	}
	memory, err := arena.Map(size, limits.NUMANode)
	if err != nil {
		return nil, err
	}
	if a.HugePages {
		arena.UseHugePages(memory)
	}
	buffers := arena.New(memory)
	if !s.private {
		a.arenas[s.device.Name()] = buffers
	}
	return buffers, nil
}

// leave undoes join. It accepts nil.
func (s *site) leave() error {
	if s == nil {
		return nil
	}
	s.acceptor.mu.Lock()
	defer s.acceptor.mu.Unlock()
	if s.users--; s.users > 0 {
		return nil
	}
	err := errors.Join(s.buffers.Close(), s.domain.Close())
	if !s.private {
		delete(s.acceptor.sites, s.device)
	} else if s.arena != nil && err == nil {
		err = arena.Unmap(s.arena.Memory())
	}
	return err
}
