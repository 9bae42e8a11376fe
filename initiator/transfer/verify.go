package transfer

import (
	"context"
	"fmt"
	"hash/maphash"
)

// digest remembers a copy by a 64-bit hash of each cell, since a stream cannot be read twice. It
// keeps nothing for holes and cells of zeros.
type digest struct {
	seed maphash.Seed
	runs []extent // The positions of the cells that have a hash, in order.
	sums []uint64
}

// extent is the bytes from start up to end.
type extent struct{ start, end int64 }

func newDigest() *digest { return &digest{seed: maphash.MakeSeed()} }

func (d *digest) record(c *chunk) {
	if c.isZero() {
		return
	}
	d.sums = append(d.sums, maphash.Bytes(d.seed, c.data))
	if last := len(d.runs) - 1; last >= 0 && d.runs[last].end == c.position {
		d.runs[last].end += c.length
	} else {
		d.runs = append(d.runs, extent{c.position, c.position + c.length})
	}
}

// comparer is a destination that uses up a digest.
type comparer struct {
	*digest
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
