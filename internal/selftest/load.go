package selftest

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/verified"
)

const (
	// minRequests is how many a verified load finishes before a check counts, however slow the device.
	minRequests   = 64
	watchInterval = time.Millisecond
)

// loadDepth is how many requests a verified load has in flight. Both ends pin memory in this one process, so
// under a limit on locked memory the depth is small enough for the usual 8 MiB.
func loadDepth() int {
	const ampleMemory = 256 << 20
	if arena.LockLimit() >= ampleMemory {
		return 16
	}
	return 4
}

// runningLoad is verified I/O in the background.
type runningLoad struct {
	*verified.Load
	*session
	ended <-chan struct{}
}

// underLoad runs verified I/O until the function meanwhile returns, and then checks every byte of the disk.
func (s setup) underLoad(ctx context.Context, step *Step, meanwhile func(runningLoad) error) error {
	depth := loadDepth()
	return s.withSession(ctx, depth*verified.LaneSize, step, func(session *session) error {
		ctx, stop := context.WithCancel(ctx)
		load, ended := verified.New(1, 0, depth), make(chan struct{})
		var failure error
		go func() {
			defer close(ended)
			failure = load.Run(ctx, session.queue)
		}()
		err := meanwhile(runningLoad{load, session, ended})
		stop()
		select {
		case <-ended:
		case <-time.After(waitTimeout):
			session.queue.Abort()
			<-ended
			return errors.Join(err, fmt.Errorf("requests were still unfinished after %v", waitTimeout))
		}
		switch {
		case failure != nil:
			return failure
		case err != nil:
			return err
		}
		return load.Check(session.disk)
	})
}

// await waits for a condition, for as long as the load makes progress.
func (l runningLoad) await(condition func() bool) error {
	done, progressed := l.Done(), time.Now()
	for !condition() {
		select {
		case <-l.ended:
			return errors.New("the load has ended")
		case <-time.After(watchInterval):
		}
		if now := l.Done(); now != done {
			done, progressed = now, time.Now()
		} else if time.Since(progressed) > waitTimeout {
			return fmt.Errorf("no request finished for %v", waitTimeout)
		}
	}
	return nil
}

func (l runningLoad) advance() error {
	goal := l.Done() + minRequests
	return l.await(func() bool { return l.Done() >= goal })
}

// mixedIO reads, writes, zeroes and flushes, in sizes that use every way of moving data.
func (s setup) mixedIO(ctx context.Context, duration time.Duration, step *Step) error {
	return s.underLoad(ctx, step, func(load runningLoad) error {
		began := time.Now()
		if err := load.await(func() bool { return time.Since(began) >= duration && load.Done() >= minRequests }); err != nil {
			return err
		}
		done := load.Done()
		step.IOPS = float64(done) / time.Since(began).Seconds()
		step.Detail = fmt.Sprintf("%d requests verified, at %.0f IOPS", done, step.IOPS)
		return load.undisturbed()
	})
}

// disconnectUnderLoad has each end drop the connection with requests in flight. The initiator must log
// in again, and finish every request with the right data.
func (s setup) disconnectUnderLoad(ctx context.Context, step *Step) error {
	return s.underLoad(ctx, step, func(load runningLoad) error {
		for _, cut := range []*atomic.Bool{&load.provider.cutInitiator, &load.provider.cutTarget} {
			if err := load.advance(); err != nil {
				return err
			}
			before := load.queue.Stats().Reconnects
			cut.Store(true)
			if err := load.await(func() bool { return load.queue.Stats().Reconnects > before }); err != nil {
				return err
			}
		}
		step.Detail = "I/O went on after each end had dropped the connection"
		return load.advance()
	})
}
