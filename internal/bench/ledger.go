package bench

import (
	"encoding/binary"
	"math/rand/v2"

	"github.com/goiser/goiser/initiator"
)

// ledger knows what a job's blocks should hold. The content depends on the run, the block and how
// often it was written, so that misplaced, lost and stale writes all show.
type ledger struct {
	seed   uint64
	blocks []byte // Each block's generation, which is zero until it is written, and the flag blockBusy.
}

const (
	blockBusy      = 0x80
	lastGeneration = blockBusy - 1
	// maxLedger is how many blocks --verify keeps track of.
	maxLedger = 1 << 30
)

func newLedger(blocks int64) *ledger {
	return &ledger{seed: rand.Uint64(), blocks: make([]byte, blocks)}
}

// begin reserves the first idle block from the wanted one on, since overlapping commands may run
// in any order, and gives a write its content.
func (l *ledger) begin(block int64, r *initiator.Request) int64 {
	for l.blocks[block]&blockBusy != 0 {
		block = (block + 1) % int64(len(l.blocks))
	}
	if r.Op == initiator.OpWrite {
		l.blocks[block] = l.blocks[block]%lastGeneration + 1
		fill(r.Data, l.content(block))
	}
	l.blocks[block] |= blockBusy
	return block
}

// end releases a block, and compares what was read if the block has been written.
func (l *ledger) end(block int64, r *initiator.Request) (compared, same bool) {
	l.blocks[block] &^= blockBusy
	if r.Op != initiator.OpRead || l.blocks[block] == 0 {
		return false, true
	}
	return true, holds(r.Data, l.content(block))
}

func (l *ledger) content(block int64) uint64 {
	return l.seed + uint64(block)<<8 + uint64(l.blocks[block])
}

// fill writes the pseudo-random words that a seed stands for.
func fill(data []byte, seed uint64) {
	words := rand.NewPCG(seed, seed)
	for ; len(data) >= 8; data = data[8:] {
		binary.LittleEndian.PutUint64(data, words.Uint64())
	}
}

// holds reports whether data is what fill would write.
func holds(data []byte, seed uint64) bool {
	words := rand.NewPCG(seed, seed)
	for ; len(data) >= 8; data = data[8:] {
		if binary.LittleEndian.Uint64(data) != words.Uint64() {
			return false
		}
	}
	return true
}
