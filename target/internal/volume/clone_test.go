package volume

import (
	"testing"

	"github.com/goiser/goiser/target/backend"
)

func TestOnlyWholeUnitsInOneDomainAreClonable(t *testing.T) {
	const unit = 4096
	file := func(domain string) *Volume {
		return &Volume{capabilities: capabilities{file: new(backend.File)}, properties: backend.Properties{AllocationUnit: unit, FailureDomain: domain}}
	}
	v, near, far, memory := file("a"), file("a"), file("b"), file("a")
	memory.file = nil
	for name, c := range map[string]struct {
		r            Range
		source       *Volume
		sourceOffset int64
		want         Range
	}{
		"aligned":         {Range{unit, 2 * unit}, near, 0, Range{unit, 2 * unit}},
		"partial ends":    {Range{512, 3 * unit}, near, unit + 512, Range{unit, 2 * unit}},
		"within a unit":   {Range{512, 1024}, near, 512, Range{}},
		"out of step":     {Range{unit, 2 * unit}, near, 512, Range{}},
		"the same volume": {Range{2 * unit, 2 * unit}, v, 0, Range{2 * unit, 2 * unit}},
		"overlapping":     {Range{0, 2 * unit}, v, unit, Range{}},
		"another domain":  {Range{0, unit}, far, 0, Range{}},
		"no file":         {Range{0, unit}, memory, 0, Range{}},
	} {
		if got := v.Clonable(c.r, c.source, c.sourceOffset); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}
