package initiator

import (
	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
)

const (
	defaultMemory = 2 << 20
	maxMemory     = 1 << 30
	// maxChunk is the longest transfer that every iSER target takes.
	maxChunk = 512 << 10
	// zerosSize is the length of each write that stands in for WRITE SAME. It is also the largest block size.
	zerosSize = 64 << 10
	// scratchSize is the size of each path's buffer for the commands that describe the disk.
	scratchSize = 16 << 10
	pageSize    = 4096
)

// queueMemory is all the memory that a queue's commands move data from or to. It is one mapping, so that
// one registration covers it.
type queueMemory struct {
	mapping []byte // This is nil once the queue has been closed.
	buffers []byte // The caller's requests use this part.
	zeros   []byte // Commands that zero a range send this part, which nothing ever writes.
}

// mapFor maps size bytes for the caller, followed by the zeros and by each path's own buffers.
func (m *queueMemory) mapFor(size, depth int, paths []*path) (err error) {
	wholePages := func(n int) int { return (n + pageSize - 1) &^ (pageSize - 1) }
	listsSize := maxSlots(depth) * scsi.UnmapListLength
	if m.mapping, err = arena.Map(wholePages(size)+zerosSize+len(paths)*(scratchSize+wholePages(listsSize)), arena.AnyNode); err != nil {
		return err
	}
	rest := m.mapping
	next := func(n int) []byte {
		part := rest[:n:n]
		rest = rest[wholePages(n):]
		return part
	}
	m.buffers, m.zeros = next(size), next(zerosSize)
	for _, p := range paths {
		p.buffers, p.unmapLists, p.scratch = m.mapping, next(listsSize), make(chan []byte, 1)
		p.scratch <- next(scratchSize)
	}
	return nil
}

func (m *queueMemory) mapped() bool { return m.mapping != nil }

func (m *queueMemory) unmap() error {
	mapping := m.mapping
	m.mapping = nil
	return arena.Unmap(mapping)
}

// maxSlots returns the most slots that a datamover of this depth has, including the one for the login.
func maxSlots(depth int) int { return depth + iscsi.SpareSlots + 1 }
