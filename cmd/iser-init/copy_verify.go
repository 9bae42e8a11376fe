package main

import (
	"context"
	"fmt"
	"hash/maphash"
)

// digest remembers a copy by a 64-bit hash of each cell, since a stream cannot be read twice.
type digest struct {
	seed maphash.Seed
	sums []uint64
}

// each yields the position and hash of every cell in a chunk. Zeros hash to zero, so a hole costs
// no hashing.
func (d *digest) each(c *chunk, yield func(position int64, sum uint64)) {
	var sum uint64
	if !c.isZero() {
		sum = maphash.Bytes(d.seed, c.data)
	}
	for done := int64(0); done < c.length; done += cellSize {
		yield(c.position+done, sum)
	}
}

func (d *digest) record(c *chunk) {
	d.each(c, func(_ int64, sum uint64) { d.sums = append(d.sums, sum) })
}

// comparer is a destination that uses up a digest.
type comparer struct {
	*digest
	sleeper
	name string
}

func (v *comparer) start(_ context.Context, c *chunk) (err error) {
	v.each(c, func(position int64, sum uint64) {
		if sum != v.sums[0] && err == nil {
			err = fmt.Errorf("verify failed: %s differs from the source in bytes %d to %d of the copy; check that nothing else writes to it, and copy again",
				v.name, position, position+min(c.length, cellSize)-1)
		}
		v.sums = v.sums[1:]
	})
	return err
}
