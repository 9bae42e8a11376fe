package volume

import (
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/target/backend"
)

// ErrBroken is in the error of every call on a volume that [Volume.Break] has failed.
var ErrBroken = errors.New("the disk does no I/O until it is opened again")

// action is what the backend was asked to do.
type action string

const (
	reading  action = "read"
	mapping  action = "allocation status"
	writing  action = "write"
	zeroing  action = "zeroing"
	flushing action = "flush"
)

// Error is the failure of a call into a backend.
type Error struct {
	action action
	offset int64
	err    error
}

func (e *Error) Error() string {
	if e.action == flushing {
		return fmt.Sprintf("a flush failed, so writes may be lost, and flushes fail until the disk is opened again: %v", e.err)
	}
	return fmt.Sprintf("%s at byte %d: %v", e.action, e.offset, e.err)
}

func (e *Error) Unwrap() error { return e.err }

// Reading reports whether the call would have left the storage unchanged.
func (e *Error) Reading() bool { return e.action == reading || e.action == mapping }

// failure logs a backend's error, if there is one, and returns it as an *Error.
func (v *Volume) failure(err error, failed action, offset int64) error {
	if err == nil {
		return nil
	}
	described := &Error{failed, offset, err}
	if !errors.Is(err, backend.ErrStandby) {
		v.LogFailure(described)
	}
	return described
}

// LogFailure logs at most once a second, because a dying disk fails every command.
func (v *Volume) LogFailure(err error) {
	if now := time.Now().Unix(); v.health.lastFailure.Swap(now) != now {
		v.log.Error("storage failed", zap.Error(err))
	}
}

// Break fails the volume for good. The state of its backend is unknown, so that is not called again.
func (v *Volume) Break(cause error) {
	broken := fmt.Errorf("%w; %w", cause, ErrBroken)
	v.health.broken.CompareAndSwap(nil, &broken)
}

// Broken returns the cause if Break has been called, and otherwise nil.
func (v *Volume) Broken() error {
	if broken := v.health.broken.Load(); broken != nil {
		return *broken
	}
	return nil
}

// Call makes a call into the backend that is expected to block, and counts it as pending meanwhile.
func (v *Volume) Call(call func() error) error {
	defer v.End(v.Begin())
	return v.guarded(call)
}

// guarded makes a call into the backend, and breaks the volume if that panics.
func (v *Volume) guarded(call func() error) (err error) {
	if err := v.Broken(); err != nil {
		return err
	}
	defer func() {
		if cause := recover(); cause != nil {
			v.log.Error("a backend panicked", zap.Any("panic", cause), zap.Stack("stack"))
			v.Break(fmt.Errorf("its backend panicked: %v", cause))
			err = v.Broken()
		}
	}()
	return call()
}
