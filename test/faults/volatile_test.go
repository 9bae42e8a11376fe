package faults

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"time"
)

// volatile is a backend with a write cache, whose power fails at a chosen step. It then keeps what
// was synced and a random part of the rest, block by block, and fails every call.
type volatile struct {
	mu     sync.Mutex
	random *rand.Rand
	steps  int // Until the power fails.

	cache, medium []byte
	dirty         []change // Oldest first.
	changes       int
	stored        []int // By block, the number of the change that the medium has.
	lost          int   // How many changes the cut dropped.
}

type change struct {
	number int
	offset int64
	data   []byte // One block.
}

func newVolatile(seed uint64, content []byte) *volatile {
	random := rand.New(rand.NewPCG(seed, 0))
	return &volatile{
		random: random, steps: 1 + random.IntN(200),
		cache: bytes.Clone(content), medium: content, stored: make([]int, len(content)/block),
	}
}

// step runs f if there is still power.
func (v *volatile) step(f func()) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.steps--
	if v.steps == 0 {
		share := v.random.Float64()
		kept := slices.DeleteFunc(slices.Clone(v.dirty), func(change) bool { return v.random.Float64() > share })
		v.store(kept)
		v.lost = len(v.dirty) - len(kept)
	}
	if v.steps <= 0 {
		return syscall.EIO
	}
	f()
	return nil
}

func (v *volatile) store(changes []change) {
	for _, c := range changes {
		if i := c.offset / block; c.number > v.stored[i] {
			v.stored[i] = c.number
			copy(v.medium[c.offset:], c.data)
		}
	}
}

func (v *volatile) write(p []byte, off int64) (changes []change) {
	copy(v.cache[off:], p)
	for data := range slices.Chunk(bytes.Clone(p), block) {
		v.changes++
		changes, off = append(changes, change{v.changes, off, data}), off+block
	}
	return changes
}

func (v *volatile) ReadAt(p []byte, off int64) (int, error) {
	return len(p), v.step(func() { copy(p, v.cache[off:]) })
}

func (v *volatile) WriteAt(p []byte, off int64) (int, error) {
	return len(p), v.step(func() { v.dirty = append(v.dirty, v.write(p, off)...) })
}

// Sync takes a while, and does not cover what is written meanwhile.
func (v *volatile) Sync() error {
	var covered int
	_ = v.step(func() { covered = v.changes }) // The next step fails too.
	time.Sleep(time.Millisecond)
	return v.step(func() {
		n, _ := slices.BinarySearchFunc(v.dirty, covered+1, func(c change, number int) int { return c.number - number })
		v.store(v.dirty[:n])
		v.dirty = v.dirty[n:]
	})
}

func (v *volatile) Size() int64 { return int64(len(v.cache)) }
func (*volatile) Close() error  { return nil }

// extendedVolatile has the optional interfaces too, so that writes take the other routes through the target.
type extendedVolatile struct{ *volatile }

func (v extendedVolatile) TryWriteAt(p []byte, off int64) bool {
	if off/block%2 == 0 {
		return false
	}
	_, err := v.WriteAt(p, off)
	return err == nil
}

func (v extendedVolatile) WriteDurableAt(p []byte, off int64) (int, error) {
	return len(p), v.step(func() { v.store(v.write(p, off)) })
}

func (v extendedVolatile) Discard(off, length int64) error {
	_, err := v.WriteAt(make([]byte, length), off)
	return err
}
