package iser

import (
	"errors"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
)

// bufferDomain is a protection domain and the data buffers that are registered in it. Its users are connections and
// callers of Retain. It is closed with the last of them, so that the device can be removed.
type bufferDomain struct {
	acceptor *Acceptor
	device   verbs.Device
	domain   verbs.Domain
	plan     regpool.Plan
	// private says that the domain belongs to one connection, because its peer can access all of its buffers.
	private bool

	// The acceptor's lock guards these. The last two are set once.
	users   int
	arena   *arena.Arena
	buffers *regpool.Memory
}

func (a *Acceptor) join(device verbs.Device, plan regpool.Plan) (*bufferDomain, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	s := a.domains[device]
	if s == nil {
		domain, err := device.NewDomain()
		if err != nil {
			return nil, err
		}
		s = &bufferDomain{acceptor: a, device: device, domain: domain, plan: plan, private: plan.Strategy == regpool.Static}
		if !s.private {
			a.domains[device] = s
		}
	}
	s.users++
	return s, nil
}

// registered returns the domain's buffers, and registers them first if that has not been done.
func (s *bufferDomain) registered() (*regpool.Memory, error) {
	s.acceptor.mu.Lock()
	defer s.acceptor.mu.Unlock()
	err := s.register()
	return s.buffers, err
}

// register maps and registers the buffers, unless that has been done. The caller holds the acceptor's lock.
func (s *bufferDomain) register() (err error) {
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

func (a *Acceptor) arenaFor(s *bufferDomain) (*arena.Arena, error) {
	size, share := sharedBuffers, sharedShare*a.pinningDevices()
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

// pinningDevices counts the devices that divide the limit on locked memory between their shared buffers.
func (a *Acceptor) pinningDevices() (n int) {
	for device := range a.domains {
		if device.Limits().PinsMemory {
			n++
		}
	}
	return n
}

// leave undoes join. It accepts nil.
func (s *bufferDomain) leave() error {
	if s == nil {
		return nil
	}
	s.acceptor.mu.Lock()
	defer s.acceptor.mu.Unlock()
	s.users--
	if s.users > 0 {
		return nil
	}
	err := errors.Join(s.buffers.Close(), s.domain.Close())
	if !s.private {
		delete(s.acceptor.domains, s.device)
	} else if s.arena != nil && err == nil {
		err = s.arena.Retire()
	}
	return err
}
