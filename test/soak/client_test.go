package soak

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/verified"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	depth      = 4
	regionSize = depth * verified.LaneSize
)

// client is one session with its own region of a disk. No request of its may fail, unless it is killed.
type client struct {
	world   *world
	url     string
	isid    [6]byte
	load    *verified.Load
	storage io.ReaderAt // What lies behind its disk.
	proxy   *rig.Proxy  // Nil if it connects directly.

	queue   *initiator.Queue
	cancel  func()
	ended   chan struct{}
	failure error
}

func (c *client) start() {
	t := c.world.t
	options := initiator.Options{
		InitiatorName: rig.InitiatorName, ISID: c.isid, FailAfter: initiator.Forever, Provider: c.world.provider,
		PingInterval: c.world.slowness * time.Second, CommandTimeout: c.world.slowness * 2 * time.Second,
	}
	queue, err := initiator.OpenQueue(t.Context(), c.url, regionSize, options)
	rig.Check(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	c.queue, c.cancel, c.ended = queue, cancel, make(chan struct{})
	go func() {
		defer close(c.ended)
		c.failure = c.load.Run(ctx, queue)
	}()
}

func (c *client) hasEnded() bool {
	select {
	case <-c.ended:
		return true
	default:
		return false
	}
}

// close waits for the load to end with an error, or with none.
func (c *client) close(want error) {
	w := c.world
	rig.Eventually(w.t, "the load on "+c.url+" ends", c.hasEnded)
	if !errors.Is(c.failure, want) {
		w.t.Fatalf("%s: %v", c.url, c.failure)
	}
	stats := c.queue.Stats()
	w.recovery.Retries += stats.Retries
	w.recovery.Timeouts += stats.Timeouts
	w.recovery.Reconnects += stats.Reconnects
	c.queue.Close()
	c.queue = nil
}

func (c *client) stop() {
	c.cancel()
	c.close(nil)
}

// kill drops the session with its commands in flight.
func (c *client) kill() {
	c.queue.Abort()
	c.close(initiator.ErrClosed)
}
