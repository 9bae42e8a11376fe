package transfer

import "bytes"

const (
	// cellSize is the unit of a copy. Each cell is read, written, hashed or found to be a hole as a whole.
	cellSize = 256 << 10
	// longestHole bounds a chunk, so that progress shows while a destination is being zeroed.
	longestHole = 1 << 30
	unknownSize = -1
)

// zeroCell is never written.
var zeroCell [cellSize]byte

// grid cuts a copy into cells that are aligned on the remote disk, so that only the first and the
// last can hold part of a block. A position counts bytes from the start of the copy.
type grid struct {
	offset int64 // Where position 0 is on the remote disk.
	end    int64 // The position at which to stop, or unknownSize if only the source's end will tell.
	holes  bool  // The destination takes chunks that are holes.
}

// place returns where in a ring's memory the data of a chunk goes.
func (g grid) place(c *chunk) (from, to int64) {
	skip := (g.offset + c.position) % cellSize
	size := cellSize - skip
	if g.end != unknownSize {
		size = min(size, g.end-c.position)
	}
	from = int64(c.slot)*cellSize + skip
	return from, from + size
}

// fillFromHole makes a chunk of the whole cells in a hole of the source, and reports whether there
// are any. The chunk and the hole start together, at the start of a cell.
func (g grid) fillFromHole(c *chunk, length int64) bool {
	length = min(length, g.end-c.position, longestHole) / cellSize * cellSize
	switch {
	case length <= 0:
		return false
	case g.holes:
		c.hole, c.length = true, length
	default:
		c.data, c.length = zeroCell[:], cellSize
	}
	c.last = c.position+c.length == g.end
	return true
}

// chunk is a cell of data, a hole of whole cells, or whole cells that the target is to copy itself.
type chunk struct {
	slot             int
	position, length int64
	data             []byte // It is in the source's memory, and only a cell of data has it.
	hole             bool
	last             bool
	busy             bool // A worker has started on the chunk and has not succeeded yet.
}

func (c *chunk) isZero() bool { return c.hole || bytes.Equal(c.data, zeroCell[:c.length]) }
