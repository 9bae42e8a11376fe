package volume

import (
	"context"
	"sync/atomic"
)

// There are two ways to stop I/O. Hold stops everyone's, and lets it wait. Fence stops the I/O of
// those owners whose Check fails, and fails it.

// holds counts the callers of Hold that have yet to release the volume.
type holds struct {
	count     atomic.Int32
	onRelease func()
}

// Held reports whether new operations must wait.
func (v *Volume) Held() bool { return v.holds.count.Load() > 0 }

// OnRelease sets what to call when the last hold ends. Set it before the volume is used.
func (v *Volume) OnRelease(resume func()) { v.holds.onRelease = resume }

// Hold makes new operations wait, and returns when those that are running have ended. Call release
// once to let them go on. If ctx ends first, they go on at once, and Hold returns the cause.
func (v *Volume) Hold(ctx context.Context) (release func(), err error) {
	v.holds.count.Add(1)
	running := func(l *Lock) bool { return l.Length > 0 && ctx.Err() == nil }
	defer context.AfterFunc(ctx, func() { v.locks.wake(running) })()
	v.locks.await(running)
	if ctx.Err() != nil {
		v.release()
		return nil, context.Cause(ctx)
	}
	return v.release, nil
}

func (v *Volume) release() {
	if v.holds.count.Add(-1) > 0 {
		return
	}
	v.Interrupt()
	if v.holds.onRelease != nil {
		v.holds.onRelease()
	}
}

// awaitRelease waits until the volume is not held, or the lock's owner has been fenced.
func (v *Volume) awaitRelease(l *Lock) error {
	s := &v.locks[0] // Any would do, since Interrupt wakes them all.
	s.mu.Lock()
	defer s.mu.Unlock()
	for v.Held() {
		if err := v.check(l); err != nil {
			return err
		}
		s.changed.Wait()
	}
	return nil
}

func (v *Volume) fenced(l *Lock) bool { return v.check(l) != nil }

// Interrupt makes the operations of fenced owners stop waiting for their locks. It does not block,
// and reports whether Fence would have anything to wait for.
func (v *Volume) Interrupt() (running bool) { return v.locks.wake(v.fenced) }

// Fence returns when no operation is running whose owner fails its Check. First make the Check fail,
// then call Fence: an operation that takes its lock later fails before it touches the backend.
func (v *Volume) Fence() {
	if v.Interrupt() {
		v.locks.await(v.fenced)
	}
}
