package ioq

import (
	"sync"
	"sync/atomic"
)

// Channel starts one session's operations, and gives them back. One goroutine at a time owns it and
// calls its methods, none of which blocks.
type Channel struct {
	inline      list // For Runner.Run.
	inlineReads int  // The bytes that those will read.
	batch       list // For Submit.
	done        list // For Collect, which needs no lock to take these.
	out         int  // Operations that Collect has yet to return.
	async       int  // How many of those a Starter or a runner's ring has.
	collected   []*Op

	hasFinished atomic.Bool // Whether there is anything in finished.
	mu          sync.Mutex
	wake        func()
	finished    list
}

// NewChannel returns a channel. The function wake tells the owner to call Collect. Any goroutine may
// call it, and it must not block.
func NewChannel(wake func()) *Channel { return &Channel{wake: wake} }

// Start takes an operation, which comes back from Collect. It runs at a later Runner.Run or Submit.
func (c *Channel) Start(op *Op) {
	op.channel = c
	c.out++
	if op.Kind > Write || !op.Queue.mayRunInline(op) {
		c.batch.push(op)
		return
	}
	c.inline.push(op)
	if op.Kind == Read {
		c.inlineReads += len(op.Data)
	}
}

// Finish makes Collect return an operation that its client has done itself.
func (c *Channel) Finish(op *Op) {
	c.out++
	c.deliver(op)
}

// Go runs an operation's function on a goroutine of its own, and Collect then returns the operation.
// It is for a function that only waits, since nothing bounds such goroutines.
func (c *Channel) Go(op *Op, wait func()) {
	c.out++
	go func() {
		wait()
		c.deliver(op)
	}()
}

// Backlog returns the number of bytes that the inline operations are expected to read.
func (c *Channel) Backlog() int { return c.inlineReads }

// Busy reports whether Collect has yet to return any operation.
func (c *Channel) Busy() bool { return c.out > 0 }

// AwaitsWorkers reports whether other threads of the scheduler have any of the channel's operations.
func (c *Channel) AwaitsWorkers() bool { return c.out > c.async }

// Submit hands the workers what cannot run inline. The owner calls it once in each turn.
func (c *Channel) Submit() {
	for !c.batch.empty() {
		// Neighbours that are for the same workers go together, under one lock.
		var run list
		to := c.batch.head.workQueue()
		for !c.batch.empty() && c.batch.head.workQueue() == to {
			run.push(c.batch.pop())
		}
		to.submit(run)
	}
}

// SubmitAll is Submit, but also hands over the operations that were to run inline, so that Queue.Interrupt finds
// them.
func (c *Channel) SubmitAll() {
	c.batch.join(c.inline.take())
	c.inlineReads = 0
	c.Submit()
}

// Collect returns the operations that have finished, in a slice that is valid until the next call.
func (c *Channel) Collect() []*Op {
	if c.hasFinished.Load() {
		c.mu.Lock()
		c.done.join(c.finished.take())
		c.hasFinished.Store(false)
		c.mu.Unlock()
	}
	c.collected = c.collected[:0]
	for op := c.done.pop(); op != nil; op = c.done.pop() {
		if op.async {
			op.async = false
			c.async--
		}
		c.collected = append(c.collected, op)
	}
	c.out -= len(c.collected)
	return c.collected
}

// deliver queues a finished operation for Collect, and wakes the owner. Any goroutine may call it.
func (c *Channel) deliver(op *Op) {
	c.mu.Lock()
	c.finished.push(op)
	first := !c.hasFinished.Swap(true)
	c.mu.Unlock()
	if first {
		c.wake()
	}
}
