package verified

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
)

// BlockSize is the block size of the disks that a Load works on.
const BlockSize = 512

// ErrWrong means that a disk holds what it must not.
var ErrWrong = errors.New("wrong data")

// version numbers the changes of a Load. Version 0 is the zeros of a new disk.
type version uint32

// ledger knows what each block of a region may hold. A block names its own address and version, so
// one that is stale, misplaced or torn shows.
type ledger struct {
	start  int64
	latest version
	// For each block, these have the last change that was acknowledged, the last that is known to be durable,
	// and the last that tried to zero it. A change later than the acknowledged one may have landed too.
	acknowledged, durable, zeroed []version
}

func newLedger(start, size int64) ledger {
	blocks := size / BlockSize
	return ledger{start: start, acknowledged: make([]version, blocks), durable: make([]version, blocks), zeroed: make([]version, blocks)}
}

// set notes a version for a range of the disk.
func (l *ledger) set(of []version, offset, length int64, v version) {
	first := (offset - l.start) / BlockSize
	for i := range length / BlockSize {
		of[first+i] = v
	}
}

// flushed records that a flush has made durable what had been acknowledged when it was submitted.
func (l *ledger) flushed(acknowledged []version) {
	for i, v := range acknowledged {
		l.durable[i] = max(l.durable[i], v)
	}
}

// PowerCut lets the disk forget what was never made durable.
func (l *ledger) PowerCut() { l.acknowledged = slices.Clone(l.durable) }

// stamp fills data with what a version writes at an offset.
func stamp(data []byte, offset int64, v version) {
	for at := 0; at < len(data); at += 16 {
		binary.LittleEndian.PutUint64(data[at:], uint64(offset)+uint64(at))
		binary.LittleEndian.PutUint64(data[at+8:], uint64(v))
	}
}

// check fails if data, which was read at an offset, is not what the disk may hold there.
func (l *ledger) check(data []byte, offset int64) error {
	for block := range slices.Chunk(data, BlockSize) {
		i := (offset - l.start) / BlockSize
		var want [BlockSize]byte
		v := version(binary.LittleEndian.Uint64(block[8:]))
		if v == 0 {
			v = l.zeroed[i]
		} else {
			stamp(want[:], offset, v)
		}
		switch {
		case !bytes.Equal(block, want[:]) || v > l.latest:
			return fmt.Errorf("%w: nobody wrote the block at byte %d, which starts with %.32x", ErrWrong, offset, block)
		case v < l.acknowledged[i]:
			return fmt.Errorf("%w: the block at byte %d has change %d, and has lost change %d", ErrWrong, offset, v, l.acknowledged[i])
		}
		offset += BlockSize
	}
	return nil
}
