package regpool

import (
	"errors"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/verbs"
)

// Memory is mapped memory that is registered in one domain.
type Memory struct {
	bytes         []byte
	region        verbs.Region
	local, remote verbs.Key
	owned         bool // Whether Close unmaps it.
}

// Map returns new memory on a NUMA node (or -1) for messages, which no peer can reach.
func Map(domain verbs.Domain, size, node int) (*Memory, error) {
	bytes, err := arena.Map(size, node)
	if err != nil {
		return nil, err
	}
	m, err := register(domain, bytes, verbs.LocalWrite)
	if err != nil {
		return nil, errors.Join(err, arena.Unmap(bytes))
	}
	m.owned = true
	return m, nil
}

// Register makes data buffers usable by the domain's pools that follow plan. The caller keeps them
// mapped until Close.
func Register(domain verbs.Domain, buffers []byte, plan Plan) (*Memory, error) {
	access := verbs.LocalWrite
	switch {
	case plan.Strategy.bindsWindows():
		access |= verbs.BindWindows
	case plan.Strategy == Static && plan.Role == Target:
		access |= verbs.RemoteWrite
	case plan.Strategy == Static:
		access |= verbs.RemoteWrite | verbs.RemoteRead
	}
	return register(domain, buffers, access)
}

func register(domain verbs.Domain, bytes []byte, access verbs.Access) (*Memory, error) {
	region, err := domain.Register(bytes, access)
	if err != nil {
		return nil, err
	}
	return &Memory{bytes: bytes, region: region, local: region.LocalKey(), remote: region.RemoteKey()}, nil
}

// Bytes returns all of the memory.
func (m *Memory) Bytes() []byte { return m.bytes }

// Span returns part of the memory with its key.
func (m *Memory) Span(part []byte) verbs.Span { return verbs.Span{Bytes: part, Key: m.local} }

// Close deregisters the memory, which no queue pair may still use. It accepts nil.
func (m *Memory) Close() error {
	if m == nil {
		return nil
	}
	// If deregistering fails, leave the memory mapped, so that the device cannot write to pages that have been
	// reused.
	if err := m.region.Close(); err != nil || !m.owned {
		return err
	}
	return arena.Unmap(m.bytes)
}
