package ibv

import "time"

// tickClock is an adapter's free-running counter.
type tickClock struct {
	mask uint64 // The counter's bits; it wraps after this value.
	kHz  uint64
}

// between returns the time from one reading to another, which is negative if to came first. The
// two must be less than half a wrap apart.
func (c tickClock) between(from, to uint64) time.Duration {
	if ahead := (to - from) & c.mask; ahead <= c.mask/2 {
		return c.duration(ahead)
	}
	return -c.duration((from - to) & c.mask)
}

// duration scales whole milliseconds apart from the rest, so that the product cannot overflow.
func (c tickClock) duration(ticks uint64) time.Duration {
	const perMillisecond = uint64(time.Millisecond)
	return time.Duration(ticks/c.kHz*perMillisecond + ticks%c.kHz*perMillisecond/c.kHz)
}
