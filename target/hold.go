package target

import (
	"context"
	"errors"
	"fmt"
	"sync"
)

// HoldDisks stops the I/O of the named disks at one instant, so that their backends can be copied or
// snapshotted. When it returns nil, no command is running on them, and every write that was acknowledged
// is flushed. New commands wait until release is called, which may be done more than once.
//
// If ctx ends before all are held, or a flush fails, none is held and I/O goes on.
func (s *Server) HoldDisks(ctx context.Context, names ...string) (release func(), err error) {
	holding, stop := context.WithCancelCause(context.Background())
	defer func() {
		if err != nil {
			stop(err)
		}
	}()
	// The first flush takes most of the dirty data, while I/O still runs.
	flush := func(st *storage) error { return st.queue.Flush() }
	hold := func(st *storage) error {
		resume, err := st.queue.Volume().Hold(holding)
		if err != nil {
			return err
		}
		context.AfterFunc(holding, resume)
		return flush(st)
	}
	for _, step := range []func(*storage) error{flush, hold} {
		errs := make([]error, len(names))
		var steps sync.WaitGroup
		for i, name := range names {
			steps.Go(func() { errs[i] = s.onStorage(ctx, name, step) })
		}
		steps.Wait()
		if err := errors.Join(errs...); err != nil {
			return nil, err
		}
	}
	return func() { stop(nil) }, nil
}

// FlushDisk makes the writes that a disk has acknowledged durable, while its I/O goes on.
func (s *Server) FlushDisk(ctx context.Context, name string) error {
	return s.onStorage(ctx, name, func(st *storage) error { return st.queue.Flush() })
}

// onStorage runs a function that may block on a disk's storage, and waits for it until ctx ends. The
// storage stays open until the function returns.
func (s *Server) onStorage(ctx context.Context, name string, work func(*storage) error) error {
	st, err := s.beginCall(ctx, name)
	if err != nil {
		return err
	}
	result := make(chan error, 1)
	go func() {
		defer st.calls.Done()
		result <- work(st)
	}()
	select {
	case err := <-result:
		if err != nil {
			return fmt.Errorf("disk %q: %w", name, err)
		}
		return nil
	case <-ctx.Done():
		return fmt.Errorf("the storage of %q has not answered: %w", name, context.Cause(ctx))
	}
}

// beginCall returns a disk's storage, and adds one to its calls. It first waits until the disk's former backends
// have drained, even if the disk has been removed, because a fence or a flush of the present one would miss the
// commands on those.
func (s *Server) beginCall(ctx context.Context, name string) (*storage, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.changeable.Err() == nil && s.drains.pending(name) {
		s.mu.Unlock()
		err := s.awaitDrains(ctx, name)
		s.mu.Lock()
		if err != nil {
			return nil, err
		}
	}
	d := s.findDisk(name)
	switch {
	case s.changeable.Err() != nil:
		return nil, errStopped
	case d == nil:
		return nil, fmt.Errorf("disk %q: %w", name, ErrNoDisk)
	}
	d.storage.calls.Add(1)
	return d.storage, nil
}
