package soak

import (
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/goiser/goiser/test/internal/rig"
)

// sample is what this process holds: the initiators, and the target that is never restarted.
type sample [4]int

var measures = [...]string{"heap KiB", "resident KiB", "goroutines", "descriptors"}

func (s sample) String() string {
	return fmt.Sprintf("%d KiB of heap, %d KiB resident, %d goroutines, %d descriptors", s[0], s[1], s[2], s[3])
}

func measure(t *testing.T) sample {
	debug.FreeOSMemory()
	var heap runtime.MemStats
	runtime.ReadMemStats(&heap)
	statm, err := os.ReadFile("/proc/self/statm")
	rig.Check(t, err)
	var mapped, resident int
	_, err = fmt.Sscan(string(statm), &mapped, &resident)
	rig.Check(t, err)
	descriptors, err := os.ReadDir("/proc/self/fd")
	rig.Check(t, err)
	return sample{int(heap.HeapAlloc >> 10), resident * os.Getpagesize() >> 10, runtime.NumGoroutine(), len(descriptors)}
}

// checkFlat compares the medians of the second and the last quarter. In the first, buffers are
// still being touched for the first time.
func checkFlat(t *testing.T, samples []sample) {
	quarter := len(samples) / 4
	if quarter < 3 {
		t.Fatalf("%d rounds of faults are too few to judge memory; give more time", len(samples))
	}
	for i, name := range measures {
		median := func(part []sample) int {
			return slices.SortedFunc(slices.Values(part), func(a, b sample) int { return a[i] - b[i] })[quarter/2][i]
		}
		early, late := median(samples[quarter:2*quarter]), median(samples[len(samples)-quarter:])
		t.Logf("%s: %d, then %d", name, early, late)
		if late > early+early/10 {
			t.Errorf("%s grew by more than a tenth", name)
		}
	}
}
