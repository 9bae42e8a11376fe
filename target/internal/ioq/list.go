package ioq

// list is a queue of operations that allocates nothing.
type list struct{ head, tail *Op }

func (l *list) empty() bool { return l.head == nil }

func (l *list) push(op *Op) {
	op.next = nil
	l.join(list{op, op})
}

func (l *list) join(other list) {
	switch {
	case other.empty():
	case l.empty():
		*l = other
	default:
		l.tail.next, l.tail = other.head, other.tail
	}
}

// pop returns the first operation, or nil.
func (l *list) pop() *Op {
	op := l.head
	if op != nil {
		l.head = op.next
	}
	if l.head == nil {
		l.tail = nil // A stale pointer would keep an ended session from being collected.
	}
	return op
}

// take empties the list, and returns what it held.
func (l *list) take() list {
	all := *l
	*l = list{}
	return all
}
