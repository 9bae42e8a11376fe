package initiator

import (
	"context"
	"time"

	"golang.org/x/sys/unix"
)

// clock reads CLOCK_MONOTONIC without a system call, through the time package's view of it.
type clock struct {
	epoch time.Time
	base  time.Duration
}

func newClock() (c clock) {
	// The closest of a few pairs of readings, since the thread may be preempted between two.
	closest := Forever
	for range 4 {
		var reading unix.Timespec
		before := time.Now()
		_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &reading) // It cannot fail with these arguments.
		if took := time.Since(before); took < closest {
			c, closest = clock{before.Add(took / 2), time.Duration(reading.Nano())}, took
		}
	}
	return c
}

func (c clock) now() time.Duration { return c.base + time.Since(c.epoch) }

func (c clock) time(reading time.Duration) time.Time { return c.epoch.Add(reading - c.base) }

// pause sleeps, and reports whether ctx has outlasted that.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
