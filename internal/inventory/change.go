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
	// changePatience is how long a request waits for its change. It bounds a snapshot's pause as well, so
	// it is under the 30 seconds after which Linux aborts a command.
	changePatience = 20 * time.Second
	// tidyPatience is how long an answer waits for work that does not affect it, such as closing a disk.
	tidyPatience = time.Second
	// causePatience is how long a change whose time is up gets to say what it was waiting for.
	causePatience = 100 * time.Millisecond
)

var errNoAnswer = api.Unavailable.Errorf("storage has not answered in %v, and the change may still be made when it does; "+
	"check the pool with `iser-target pool list`, and ask again", changePatience)

// change runs work on a goroutine of its own, since any call into storage can block for ever. If the
// caller stops waiting, the context of work ends. Work then begins nothing new, but it keeps its locks
// until it has finished or undone what it has begun.
func change[T any](ctx context.Context, inv *Inventory, work func(context.Context) (T, error)) (T, error) {
	type outcome struct {
		result T
		err    error
	}
	var none T
	ctx, cancel := context.WithTimeoutCause(ctx, changePatience, errNoAnswer)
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
		case <-time.After(causePatience):
			last.err = context.Cause(ctx)
		}
	}
	switch {
	case last.err == nil:
		return last.result, nil
	case inv.ctx.Err() != nil:
		return none, errStopping
	}
	return none, refusalOf(last.err)
}

// changeDisk is change, with the lock of a disk held around work.
func changeDisk[T any](ctx context.Context, inv *Inventory, disk string, work func(context.Context) (T, error)) (T, error) {
	return changeLocked(ctx, inv, diskLock(disk), work)
}

func changeLocked[T any](ctx context.Context, inv *Inventory, name lockName, work func(context.Context) (T, error)) (T, error) {
	return change(ctx, inv, func(ctx context.Context) (result T, err error) {
		unlock, err := inv.locks.lock(ctx, name)
		if err != nil {
			return result, err
		}
		defer unlock()
		return work(ctx)
	})
}

// nothing is the result of a deletion.
type nothing struct{}

// begin starts a goroutine that Stop knows of.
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

// tidy runs the last part of a change, which does not affect its answer, and waits for that for a short while.
func (inv *Inventory) tidy(ctx context.Context, work func()) {
	ctx, done := context.WithTimeout(ctx, tidyPatience)
	inv.running.Go(func() {
		defer done()
		work()
	})
	<-ctx.Done()
}

// refusalOf gives an error its code. One that wraps a refusal has the code of that.
func refusalOf(err error) error {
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
