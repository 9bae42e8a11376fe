// Package alloctest checks that code allocates nothing in its steady state.
package alloctest

import "testing"

// None fails the test unless one whole run of work makes no allocation. It allows a few tries, because the count
// includes allocations by the runtime's own goroutines.
func None(t testing.TB, work func()) {
	t.Helper()
	var counts []float64
	for range 5 {
		count := testing.AllocsPerRun(1, work)
		if count == 0 {
			return
		}
		counts = append(counts, count)
	}
	t.Errorf("every run allocated: %v times", counts)
}
