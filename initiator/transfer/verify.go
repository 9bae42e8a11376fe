package transfer

import (
	"context"
	"fmt"
	"hash/maphash"
)

// checksums records a 64-bit hash of each cell of the source, since a stream cannot be read twice. It records
// nothing for holes and cells of zeros.
type checksums struct {
	seed maphash.Seed
	runs []extent // The positions of the cells that have a hash, in order.
	sums []uint64
}

// extent is the bytes from start up to end.
type extent struct{ start, end int64 }

func newChecksums() *checksums { return &checksums{seed: maphash.MakeSeed()} }

func (s *checksums) record(c *chunk) {
	if c.isZero() {
		return
	}
	s.sums = append(s.sums, maphash.Bytes(s.seed, c.data))
	if last := len(s.runs) - 1; last >= 0 && s.runs[last].end == c.position {
		s.runs[last].end += c.length
	} else {
		s.runs = append(s.runs, extent{c.position, c.position + c.length})
	}
}

// comparer is a destination that compares each chunk with the next of the checksums.
type comparer struct {
	*checksums
	sleeper
	name string
}

func (v *comparer) start(_ context.Context, c *chunk) error {
	end := c.position + c.length
	if len(v.runs) == 0 || v.runs[0].start >= end {
		if !c.isZero() {
			return v.mismatch(c.position, end)
		}
		return nil
	}
	run := &v.runs[0]
	if c.hole || maphash.Bytes(v.seed, c.data) != v.sums[0] {
		return v.mismatch(run.start, min(run.start+cellSize, end))
	}
	v.sums, run.start = v.sums[1:], end
	if run.start == run.end {
		v.runs = v.runs[1:]
	}
	return nil
}

func (v *comparer) mismatch(start, end int64) error {
	return fmt.Errorf("%w: %s differs from the source in bytes %d to %d of the copy; check that nothing else writes to it, and copy again",
		ErrMismatch, v.name, start, end-1)
}
