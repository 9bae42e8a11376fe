package ioq

import "sync"

// checker asks a backend about its storage. It has one call at a time, so a stalled volume costs
// one worker however often it is asked.
type checker struct {
	internalClient
	op Op

	mu     sync.Mutex
	busy   bool
	closed bool
	asking []func(size int64)
	idle   sync.WaitGroup
}

// check has a worker ask whether the volume's storage is still in place, if its backend can say.
func (q *Queue) check() {
	if q.volume.Checkable() {
		q.checker.start()
	}
}

// Inspect asks the backend for its size, and whether its storage is still in place. It does not
// block. A worker calls answer with the size, which is zero if the backend cannot say.
func (q *Queue) Inspect(answer func(size int64)) {
	q.checker.mu.Lock()
	q.checker.asking = append(q.checker.asking, answer)
	q.checker.mu.Unlock()
	q.checker.start()
}

func (c *checker) start() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.busy && !c.closed {
		c.busy = true
		c.idle.Add(1)
		c.op.Queue.submit(&c.op)
	}
}

// Run goes on until it has answered everyone who has asked, each with a size read after the question.
func (c *checker) Run() error {
	defer c.idle.Done()
	v := c.op.Queue.volume
	for first := true; ; first = false {
		c.mu.Lock()
		asking := c.asking
		c.asking, c.busy = nil, first || len(asking) > 0
		done := !c.busy
		c.mu.Unlock()
		if done {
			return nil
		}
		v.Check()
		if len(asking) > 0 {
			size := v.StorageSize()
			for _, answer := range asking {
				answer(size)
			}
		}
	}
}

func (c *checker) close() {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	c.idle.Wait()
}
