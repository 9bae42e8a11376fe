package blockdev

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goiser/goiser/initiator"
)

// flushTimeout bounds each attempt to get data to safety when a device ends.
const flushTimeout = 4 * time.Second

// ErrNotFlushed means that a device ended while its disk could not be reached.
var ErrNotFlushed = errors.New("the disk's cache was not flushed")

// Detach removes the device; call Close after it. Without force it fails with [ErrInUse] if the
// device is, and the device goes on working. With force it gives cached data a few seconds to
// reach the disk and then fails all I/O, and a loop device keeps its name until its last user has
// gone.
func (d *Device) Detach(force bool) error {
	select {
	case <-d.Done(): // Another device may have the same name by now.
		return nil
	default:
	}
	if force {
		defer time.AfterFunc(flushTimeout, d.abort).Stop()
		writeBack(d.Path())
		return d.server.Stop()
	}
	if err := whileUnused(d.Path(), d.server.Stop); err != nil {
		return err
	}
	select {
	case <-d.Done():
		return nil
	case <-time.After(udevTimeout):
		return stillOpenError(d.Path())
	}
}

// abort fails all I/O.
func (d *Device) abort() {
	for _, q := range d.queues {
		q.Abort()
	}
}

// Close stops serving, flushes the disk's cache and logs out. A device that was not detached is
// left as if the process had died.
func (d *Device) Close() error {
	d.closeOnce.Do(func() {
		d.closeErr = d.server.Close()
		d.watching.Wait()
		if !d.readOnly {
			d.closeErr = errors.Join(d.closeErr, flush(d.queues[0]))
		}
		d.disconnect()
	})
	return d.closeErr
}

func flush(q *initiator.Queue) error {
	ctx, cancel := context.WithTimeout(context.Background(), flushTimeout)
	defer cancel()
	request := &initiator.Request{Op: initiator.OpFlush}
	q.Submit(request)
	for {
		finished, err := q.Wait(ctx)
		if slices.Contains(finished, request) {
			err = request.Err
			if err == nil {
				return nil
			}
		}
		if err != nil {
			q.Abort() // There is no use in waiting for a logout as well.
			return fmt.Errorf("%w, so writes since the last sync may not be durable: %w", ErrNotFlushed, err)
		}
	}
}
