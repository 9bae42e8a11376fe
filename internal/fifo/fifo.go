// Package fifo is a queue that allocates only when it grows past its greatest length so far.
package fifo

// Queue is a first-in, first-out queue. The zero value is empty.
type Queue[T any] struct {
	ring        []T // Its length is a power of two.
	head, count int
}

// Len returns the number of items.
func (q *Queue[T]) Len() int { return q.count }

// Reserve makes room for n items, so that pushing them allocates nothing.
func (q *Queue[T]) Reserve(n int) {
	if n <= len(q.ring) {
		return
	}
	size := max(len(q.ring), 4)
	for size < n {
		size *= 2
	}
	ring := make([]T, size)
	for i := range q.count {
		ring[i] = *q.at(i)
	}
	q.ring, q.head = ring, 0
}

// Push adds an item at the back.
func (q *Queue[T]) Push(item T) {
	if q.count == len(q.ring) {
		q.Reserve(q.count + 1)
	}
	q.count++
	*q.at(q.count - 1) = item
}

// Front returns the oldest item. The queue must not be empty.
func (q *Queue[T]) Front() T { return q.ring[q.head] }

// Pop removes the oldest item. The queue must not be empty.
func (q *Queue[T]) Pop() T {
	var zero T
	item := q.ring[q.head]
	q.ring[q.head] = zero
	q.head = (q.head + 1) & (len(q.ring) - 1)
	q.count--
	if q.count == 0 {
		q.head = 0 // A queue that is mostly short then stays in one cache line.
	}
	return item
}

// DeleteFunc removes the items for which del is true, and keeps the others in order.
func (q *Queue[T]) DeleteFunc(del func(T) bool) {
	for range q.count {
		if item := q.Pop(); !del(item) {
			q.Push(item)
		}
	}
}

func (q *Queue[T]) at(i int) *T { return &q.ring[(q.head+i)&(len(q.ring)-1)] }
