package verified

import (
	"errors"
	"testing"
)

func TestLedgerJudges(t *testing.T) {
	const start = 8 * BlockSize
	written := func(offset int64, v version) []byte {
		data := make([]byte, BlockSize)
		stamp(data, offset, v)
		return data
	}
	// Change 2 is durable, 3 is acknowledged, and 4 is in flight.
	l := newLedger(start, BlockSize)
	l.latest, l.acknowledged[0], l.durable[0] = 4, 3, 2
	for _, cut := range []bool{false, true} {
		if cut {
			l.PowerCut()
		}
		for name, c := range map[string]struct {
			data []byte
			ok   bool
		}{
			"acknowledged": {written(start, 3), true},
			"in flight":    {written(start, 4), true},
			"durable":      {written(start, 2), cut},
			"stale":        {written(start, 1), false},
			"future":       {written(start, 5), false},
			"misplaced":    {written(0, 3), false},
			"torn":         {append(written(start, 3)[:496], written(start, 4)[496:]...), false},
			"zeros":        {make([]byte, BlockSize), false},
		} {
			if err := l.check(c.data, start); errors.Is(err, ErrWrong) == c.ok {
				t.Errorf("%s, with a power cut %v: %v", name, cut, err)
			}
		}
	}
}
