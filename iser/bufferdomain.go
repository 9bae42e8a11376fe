package iser

import (
	"errors"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
)

// site is a protection domain with the data buffers registered in it. It ends with its last
// user, which is a connection or a caller of Retain, so that a device can be removed.
type site struct {
	acceptor *Acceptor
	device   verbs.Device
	domain   verbs.Domain
	plan     regpool.Plan
	private  bool // Whether it is one connection's, because its peer can reach all of its buffers.

	// The acceptor's lock guards these. The last two are set once.
	users   int
	arena   *arena.Arena
	buffers *regpool.Memory
}

func (a *Acceptor) join(device verbs.Device, plan regpool.Plan) (*site, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	s := a.sites[device]
	if s == nil {
		domain, err := device.NewDomain()
		if err != nil {
			return nil, err
		}
		s = &site{acceptor: a, device: device, domain: domain, plan: plan, private: plan.Strategy == regpool.Static}
		if !s.private {
			a.sites[device] = s
		}
	}
	s.users++
	return s, nil
}

// registered returns the site's buffers, and registers them first if nobody has yet.
func (s *site) registered() (*regpool.Memory, error) {
	s.acceptor.mu.Lock()
	defer s.acceptor.mu.Unlock()
	err := s.register()
	return s.buffers, err
}

// register needs the acceptor's lock.
func (s *site) register() (err error) {
	if s.arena == nil {
		if s.arena, err = s.acceptor.arenaFor(s); err != nil {
			return err
		}
	}
	if s.buffers == nil {
		s.buffers, err = regpool.Register(s.domain, s.arena.Memory(), s.plan)
	}
	return err
}

func (a *Acceptor) arenaFor(s *site) (*arena.Arena, error) {
	size, share := sharedBuffers, sharedShare*a.pinningSites()
	if s.private {
		size, share = privateBuffers, privateShare
	} else if known := a.arenas[s.device.Name()]; known != nil {
		return known, nil
	}
	limits := s.device.Limits()
	if limits.PinsMemory {
		size = max(min(size, a.lockedMemory/share)/arena.MaxBuffer, 1) * arena.MaxBuffer
	}
	reserve := size / reserveShare / arena.MaxBuffer * arena.MaxBuffer
	if limits.Pageable && !limits.PinsMemory && !s.private {
		size, reserve = size+arena.UnpinnedReserve, arena.UnpinnedReserve
	}
	memory, err := arena.Map(size, limits.NUMANode)
	if err != nil {
		return nil, err
	}
	if a.HugePages {
		arena.UseHugePages(memory)
	}
	buffers := arena.New(memory, reserve)
	if !s.private {
		a.arenas[s.device.Name()] = buffers
	}
	return buffers, nil
}

// pinningSites counts the devices that divide the limit on locked memory between their shared buffers.
func (a *Acceptor) pinningSites() (n int) {
	for device := range a.sites {
		if device.Limits().PinsMemory {
			n++
		}
	}
	return n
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
		err = s.arena.Retire()
	}
	return err
}
