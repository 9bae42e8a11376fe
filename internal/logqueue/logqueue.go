// Package logqueue keeps a log that nobody reads from blocking the program. Pass a logger through [Wrap].
package logqueue

import (
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/goiser/goiser/internal/fifo"
)

const (
	// timeout is how long a caller waits for its entry to be written. As long as the log is being read, each
	// entry is written before its caller continues, so none is lost at exit.
	timeout = 100 * time.Millisecond
	// capacity is how many entries may wait. Later ones are dropped, and counted.
	capacity = 4096
)

// Wrap returns a logger that writes to log from another goroutine, which runs only while entries
// wait. The values in an entry's fields must not change after the call.
func Wrap(log *zap.Logger) *zap.Logger {
	return log.WithOptions(zap.WrapCore(func(inner zapcore.Core) zapcore.Core {
		if _, wrapped := inner.(core); wrapped {
			return inner
		}
		return core{inner, &queue{root: inner}}
	}))
}

type core struct {
	zapcore.Core
	queue *queue
}

func (c core) With(fields []zapcore.Field) zapcore.Core { return core{c.Core.With(fields), c.queue} }

func (c core) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if c.Enabled(entry.Level) {
		return checked.AddCore(entry, c)
	}
	return checked
}

func (c core) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	fields = slices.Clone(fields)
	c.queue.do(func() { c.Core.Check(entry, nil).Write(fields...) })
	return nil
}

func (c core) Sync() error {
	c.queue.do(func() { _ = c.Core.Sync() }) // The caller may have gone on by now.
	return nil
}

type job struct {
	write func()
	done  chan struct{}
}

type queue struct {
	root zapcore.Core

	mu      sync.Mutex
	jobs    fifo.Queue[job]
	running bool
	behind  bool // A caller has given up waiting, so no other waits until the queue is empty.
	dropped int
}

func (q *queue) do(write func()) {
	j := job{write, make(chan struct{})}
	if !q.push(j) {
		return
	}
	select {
	case <-j.done:
	case <-time.After(timeout):
		q.mu.Lock()
		defer q.mu.Unlock()
		q.behind = q.running
	}
}

// push reports whether the job is worth waiting for.
func (q *queue) push(j job) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.jobs.Len() == capacity {
		q.dropped++
		return false
	}
	q.jobs.Push(j)
	if !q.running {
		q.running = true
		go q.run()
	}
	return !q.behind
}

func (q *queue) run() {
	for j, ok := q.pop(); ok; j, ok = q.pop() {
		j.write()
		close(j.done)
	}
}

func (q *queue) pop() (j job, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch dropped := q.dropped; {
	case q.jobs.Len() > 0:
		return q.jobs.Pop(), true
	case dropped > 0:
		q.dropped = 0
		return job{func() {
			zap.New(q.root).Warn("log entries were dropped, because the log was not being read", zap.Int("entries", dropped))
		}, make(chan struct{})}, true
	}
	q.running, q.behind = false, false
	return job{}, false
}
