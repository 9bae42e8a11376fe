package target

import (
	"context"
	"fmt"
	"time"

	"go.uber.org/zap"
)

// checkSizes refuses a disk that has become too small, and notes the sizes that have changed.
func (r *reload) checkSizes(ctx context.Context) error {
	found, err := r.inspect(ctx)
	if err != nil {
		return err
	}
	for _, d := range r.entries {
		size, old, block := found[d.storage], r.old.disks[d.entry.Name], int64(d.blockSize())
		switch {
		case d.config.Backend == nil:
		case !r.fresh[d.storage] && d.storage.queue.Volume().Shared() != nil: // It follows its size by itself.
		case size == 0:
			r.peerLog.Warn("a disk keeps its size, because its storage did not give one; reload again when that answers", zap.String("disk", d.entry.Name))
		case old != nil && size < old.Size() && !d.entry.AllowShrink:
			return d.configError(fmt.Errorf("it would shrink from %d to %d bytes; restore its size, or allow shrinking", old.Size(), size))
		case size < block:
			return d.configError(fmt.Errorf("its %d bytes are less than one block; make it larger, or remove it", size))
		case size-size%block != d.Size():
			r.sizes[d.disk] = size - size%block
		}
	}
	return nil
}

// inspect asks all storage for its size at once, and goes on without any that does not answer in time.
func (r *reload) inspect(ctx context.Context) (map[*storage]int64, error) {
	sizes, asked, expected := map[*storage]int64{}, map[*storage]bool{}, map[*storage]bool{}
	type answer struct {
		storage *storage
		size    int64
	}
	answers := make(chan answer, len(r.entries))
	for _, d := range r.entries {
		switch st, v := d.storage, d.storage.queue.Volume(); {
		case r.fresh[st]:
			sizes[st] = v.Size()
		case !asked[st] && !v.Missing():
			asked[st] = true
			if !v.Stalled() {
				expected[st] = true
			}
			st.queue.Inspect(func(size int64) { answers <- answer{st, size} })
		}
	}
	deadline := time.After(sizeTimeout)
	for range len(asked) {
		var stalledDeadline <-chan time.Time
		if len(expected) == 0 {
			stalledDeadline = time.After(stalledSizeTimeout)
		}
		select {
		case a := <-answers:
			sizes[a.storage] = a.size
			delete(expected, a.storage)
		case <-stalledDeadline:
			return sizes, nil
		case <-deadline:
			return sizes, nil
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	return sizes, nil
}
