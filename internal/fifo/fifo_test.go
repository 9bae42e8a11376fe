package fifo

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestQueueAgreesWithASlice(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	var q Queue[int]
	var model []int
	for step := range 10000 {
		switch n := random.IntN(100); {
		case n == 0:
			third := func(item int) bool { return item%3 == 0 }
			q.DeleteFunc(third)
			model = slices.DeleteFunc(model, third)
		case n == 1:
			q.Reserve(random.IntN(step + 1))
		case n < 60 || len(model) == 0:
			q.Push(step)
			model = append(model, step)
		case q.Front() != model[0] || q.Pop() != model[0]:
			t.Fatalf("step %d: the front is not %d", step, model[0])
		default:
			model = model[1:]
		}
		if q.Len() != len(model) {
			t.Fatalf("step %d: %d items, want %d", step, q.Len(), len(model))
		}
	}
}
