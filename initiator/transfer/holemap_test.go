package transfer

import (
	"encoding/binary"
	"fmt"
	"math"
	"path/filepath"
	"testing"
)

func TestOnlyConsistentRunsAreHoles(t *testing.T) {
	const block, cell, mapped, unknown = 512, cellSize / 512, 0, 4
	type run struct {
		first  uint64
		blocks uint32
		status byte
	}
	within := extent{2 * cellSize, 10 * cellSize}
	for name, c := range map[string]struct {
		runs  []run
		holes []extent // In cells, as is reach.
		reach int64
	}{
		"no runs":         {nil, nil, 2},
		"joined":          {[]run{{2 * cell, 1, statusDeallocated}, {2*cell + 1, cell - 1, statusAnchored}, {3 * cell, cell, mapped}}, []extent{{2, 3}}, 4},
		"too short":       {[]run{{2 * cell, cell - 1, statusDeallocated}, {3*cell - 1, 1, mapped}}, nil, 3},
		"unknown":         {[]run{{2 * cell, cell, unknown}, {3 * cell, cell, statusDeallocated}}, []extent{{3, 4}}, 4},
		"starts early":    {[]run{{0, 4 * cell, statusDeallocated}}, []extent{{2, 4}}, 4},
		"starts late":     {[]run{{3 * cell, cell, statusDeallocated}}, nil, 2},
		"a gap":           {[]run{{2 * cell, cell, statusDeallocated}, {4 * cell, cell, statusDeallocated}}, []extent{{2, 3}}, 3},
		"an overlap":      {[]run{{2 * cell, 2 * cell, mapped}, {3 * cell, 4 * cell, statusDeallocated}}, nil, 4},
		"an empty run":    {[]run{{2 * cell, 0, statusDeallocated}, {2 * cell, cell, statusDeallocated}}, nil, 2},
		"past the end":    {[]run{{2 * cell, math.MaxUint32, statusDeallocated}}, []extent{{2, 10}}, 10},
		"a wrapped range": {[]run{{math.MaxUint64, 9 * cell, statusDeallocated}}, nil, 2},
	} {
		answer := binary.BigEndian.AppendUint64(nil, uint64(4+len(c.runs)*statusDescriptorLength)<<32)
		for _, r := range c.runs {
			answer = append(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(answer, r.first), r.blocks), r.status, 0, 0, 0)
		}
		var want []extent
		for _, hole := range c.holes {
			want = append(want, extent{hole.start * cellSize, hole.end * cellSize})
		}
		holes, reach := appendHoles(nil, answer, within, block)
		equal(t, name+": the holes", fmt.Sprint(holes), fmt.Sprint(want))
		equal(t, name+": the reach", reach, c.reach*cellSize)
		for n := range answer {
			_, shorter := appendHoles(nil, answer[:n], within, block)
			below(t, name+": the reach of a part", shorter, reach+1)
		}
	}
}

// fragmented has data in every other block.
type fragmented struct{ *spy }

func (f fragmented) Allocation(off int64) (bool, int64, error) {
	f.mappings.Add(1)
	return off/512%2 == 0, 512, nil
}

func TestFragmentedDiskIsSeldomAsked(t *testing.T) {
	const size = 256 * cellSize
	disk := newSpy(t, size)
	must(t, run(t, alone(t, fragmented{disk}), Path(filepath.Join(t.TempDir(), "out")), Options{}))
	equal(t, "bytes read", disk.read.Load(), size)
	below(t, "runs asked about", disk.mappings.Load(), 10*maxRuns)
}
