package inventory

import (
	"context"
	"errors"
	"io/fs"
	"syscall"
	"time"

	"github.com/goiser/goiser/internal/imagelock"
	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target/api"
)

const (
	// changeTimeout is how long a request waits for its change. It also bounds how long a snapshot pauses I/O, so
	// it must stay under the 30 seconds after which Linux aborts a command.
	changeTimeout = 20 * time.Second
	// cleanupTimeout is how long an answer waits for work that does not affect it, such as closing a disk.
	cleanupTimeout = time.Second
	// causeTimeout is how long a change that has timed out gets to return its own, more specific error.
	causeTimeout = 100 * time.Millisecond
)

var errNoAnswer = api.Unavailable.Errorf("storage has not answered in %v, and the change may still be made when it does; "+
	"check the pool with `iser-target pool list`, and ask again", changeTimeout)

// change runs work on a goroutine of its own, because any call into storage can block for ever. If the caller
// stops waiting, change cancels the context of work. work must then start no new step, but keeps its locks until
// it has finished or undone the steps that it has started.
func change[T any](ctx context.Context, inv *Inventory, work func(context.Context) (T, error)) (T, error) {
	type outcome struct {
		result T
		err    error
	}
	var none T
	ctx, cancel := context.WithTimeoutCause(ctx, changeTimeout, errNoAnswer)
	defer cancel()
	defer context.AfterFunc(inv.ctx, cancel)()
	ended := make(chan outcome, 1)
	err := inv.begin(func() {
		result, err := work(ctx)
		ended <- outcome{result, err}
	})
	if err != nil {
		return none, err
	}
	var last outcome
	select {
	case last = <-ended:
	case <-ctx.Done():
		select {
		case last = <-ended:
		case <-time.After(causeTimeout):
			last.err = context.Cause(ctx)
		}
	}
	switch {
	case last.err == nil:
		return last.result, nil
	case inv.ctx.Err() != nil:
		return none, errStopping
	}
	return none, toAPIError(last.err)
}

// changeDisk is change, with the lock of a disk held around work.
func changeDisk[T any](ctx context.Context, inv *Inventory, disk string, work func(context.Context) (T, error)) (T, error) {
	return changeLocked(ctx, inv, diskLock(disk), work)
}

func changeLocked[T any](ctx context.Context, inv *Inventory, name lockName, work func(context.Context) (T, error)) (T, error) {
	return change(ctx, inv, func(ctx context.Context) (result T, err error) {
		unlock, err := inv.lock(ctx, name)
		if err != nil {
			return result, err
		}
		defer unlock()
		return work(ctx)
	})
}

// nothing is the result of a deletion.
type nothing struct{}

// begin runs work on a goroutine that Stop waits for.
func (inv *Inventory) begin(work func()) error {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	switch {
	case inv.ctx.Err() != nil:
		return errStopping
	case !inv.started:
		return api.Unavailable.Errorf("the server is still starting; ask again")
	}
	inv.running.Go(work)
	return nil
}

// cleanUp starts the last part of a change, which does not affect the answer, and waits for it for at most
// cleanupTimeout.
func (inv *Inventory) cleanUp(ctx context.Context, work func()) {
	ctx, done := context.WithTimeout(ctx, cleanupTimeout)
	inv.running.Go(func() {
		defer done()
		work()
	})
	<-ctx.Done()
}

// toAPIError turns an error into an [api.Error] with a fitting code. If the error wraps an api.Error, it keeps that
// code.
func toAPIError(err error) error {
	code := api.Internal
	switch inner, isRefusal := errors.AsType[*api.Error](err); {
	case isRefusal:
		code = inner.Code
	case errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		return api.Unavailable.Errorf("the request ended before its change did, and that may still be made (%v); ask again", err)
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		code = api.Full
	case errors.Is(err, syscall.EFBIG):
		code = api.TooLarge
	case errors.Is(err, pool.ErrNoSnapshots):
		code = api.Unsupported
	case errors.Is(err, imagelock.ErrInUse):
		code = api.InUse
	case errors.Is(err, fs.ErrExist):
		code = api.Exists
	}
	return code.Errorf("%v", err)
}
