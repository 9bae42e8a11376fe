package initiator

import (
	"errors"
	"fmt"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/scsi"
)

// check returns the error for a request that cannot be sent. The task is the one that covers all of it.
func (q *ioQueue) check(r *Request, t task) error {
	disk := q.owner.paths.disk
	switch {
	case q.owner.closed:
		return ErrClosed
	case r.session != nil || r.Op == OpFlush:
		return nil
	case r.Op == OpCommand:
		_, data, _ := r.Command.encode()
		if err := r.Command.check(disk.MaxTransfer); err != nil {
			return err
		}
		return q.checkBuffer(data)
	case r.Op > OpCommand:
		return fmt.Errorf("%d is no operation; use one of the constants", r.Op)
	case t.offset < 0 || t.length < 0 || t.length > disk.Size-t.offset:
		return outOfRange(t.offset, t.length, disk.Size)
	case (t.offset|t.length)&int64(disk.BlockSize-1) != 0:
		return fmt.Errorf("%d bytes at offset %d are not whole blocks; use multiples of %d", t.length, t.offset, disk.BlockSize)
	case r.Op == OpDiscard && !disk.Thin:
		return fmt.Errorf("%w: the disk is not thin provisioned, so it cannot discard; write zeros instead", errors.ErrUnsupported)
	case r.Op == OpRead || r.Op == OpWrite:
		return q.checkBuffer(r.Data)
	}
	return nil
}

func outOfRange(offset, length, size int64) error {
	return fmt.Errorf("%d bytes at offset %d are %w; stay within its %d bytes", length, offset, ErrOutOfRange, size)
}

func (q *ioQueue) checkBuffer(data []byte) error {
	if _, inside := arena.Offset(q.memory.buffers, data); !inside && len(data) > 0 {
		return errors.New("a request's buffer is not the queue's; use a part of Queue.Memory")
	}
	return nil
}

func (c *Command) check(maxTransfer int) error {
	const shortestCDB = 6
	switch {
	case len(c.CDB) < shortestCDB || len(c.CDB) > len(scsi.CDB{}):
		return fmt.Errorf("a CDB has %d bytes; give 6 to 16", len(c.CDB))
	case len(c.In) > 0 && len(c.Out) > 0:
		return errors.New("a command moves data both ways; give only one of In and Out")
	case len(c.In)+len(c.Out) > maxTransfer:
		return fmt.Errorf("a command moves %d bytes; use at most %d", len(c.In)+len(c.Out), maxTransfer)
	}
	return nil
}
