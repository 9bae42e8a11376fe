package ibv

import (
	"math"
	"testing"
	"time"
)

func TestTimeBetweenTicks(t *testing.T) {
	const mask48 = 1<<48 - 1
	for _, c := range []struct {
		name     string
		clock    tickClock
		from, to uint64
		want     time.Duration
	}{
		{"no time", tickClock{mask48, 156_250}, 7, 7, 0},
		{"a second", tickClock{mask48, 156_250}, 5, 156_250_005, time.Second},
		{"ticks of 6.4 ns", tickClock{mask48, 156_250}, 0, 5, 32},
		{"backwards", tickClock{mask48, 156_250}, 156_250, 0, -time.Millisecond},
		{"over the wrap", tickClock{mask48, 1_000_000}, mask48 - 9, 10, 20},
		{"backwards over the wrap", tickClock{mask48, 1_000_000}, 10, mask48 - 9, -20},
		{"bits above the mask", tickClock{mask48, 1_000_000}, 1 << 50, 3, 3},
		{"a full-width wrap", tickClock{math.MaxUint64, 1_000_000}, math.MaxUint64, 1, 2},
		{"a year", tickClock{math.MaxUint64, 1_000_000}, 0, uint64(8760 * time.Hour), 8760 * time.Hour},
	} {
		if got := c.clock.between(c.from, c.to); got != c.want {
			t.Errorf("%s: got %v, want %v", c.name, got, c.want)
		}
	}
}
