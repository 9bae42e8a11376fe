// Package monotonic reads CLOCK_MONOTONIC without a system call, by adding an offset to the time package's
// monotonic reading. Make a [Clock] with [New].
package monotonic

import (
	"math"
	"time"

	"golang.org/x/sys/unix"
)

// Clock converts between readings of CLOCK_MONOTONIC and values of time.Time.
type Clock struct {
	epoch time.Time
	base  time.Duration
}

// New returns a Clock.
func New() (c Clock) {
	// Keep the closest of a few pairs of readings, because the thread may be preempted between two.
	closest := time.Duration(math.MaxInt64)
	for range 4 {
		var reading unix.Timespec
		before := time.Now()
		_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &reading) // It cannot fail with these arguments.
		if took := time.Since(before); took < closest {
			c, closest = Clock{before.Add(took / 2), time.Duration(reading.Nano())}, took
		}
	}
	return c
}

// Now returns the present reading.
func (c Clock) Now() time.Duration { return c.base + time.Since(c.epoch) }

// Time returns the time of a reading.
func (c Clock) Time(reading time.Duration) time.Time { return c.epoch.Add(reading - c.base) }
