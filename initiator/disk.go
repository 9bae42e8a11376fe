package initiator

import (
	"cmp"
	"context"
	"io"
	"sync"
)

// commandsPerCall is how many commands of one call may be in flight.
const commandsPerCall = 4

// Disk is a remote disk that is safe for concurrent use. It takes any buffers at any offsets, but a
// write of part of a block reads the block first, and the other calls wait meanwhile.
//
// When a context ends, its call returns at once and no longer uses its buffer. A write that was in
// flight may still be stored, but not after a later one.
type Disk struct {
	queue   *Queue
	buffers buffers
	close   func() error
}

// Dial logs in to a disk. The context bounds only that.
func Dial(ctx context.Context, url string, options Options) (*Disk, error) {
	q, err := OpenQueue(ctx, url, defaultMemory, options)
	if err != nil {
		return nil, err
	}
	d := &Disk{queue: q}
	d.buffers.init(q.Memory())
	running, stop := context.WithCancel(context.Background())
	var polling sync.WaitGroup
	polling.Go(func() {
		for running.Err() == nil {
			_, _ = q.Wait(running) // This returns no requests, since each signals its own caller.
		}
		q.owner.disconnect()
	})
	d.close = sync.OnceValue(func() error {
		stop()
		polling.Wait()
		d.buffers.close()
		return q.owner.unmap()
	})
	return d, nil
}

// Close logs out. Calls that are waiting fail with [ErrClosed]. It does not flush.
func (d *Disk) Close() error { return d.close() }

// Size returns the disk's size in bytes, which follows the target's announcements.
func (d *Disk) Size() int64 { return d.info().Size }

// Info describes the disk as it was last seen.
func (d *Disk) Info() Info { return d.queue.Info() }

func (d *Disk) info() *Info { return d.queue.shared.status.info.Load() }

// Paths describes the sessions, in the order of their URLs.
func (d *Disk) Paths() []PathStatus { return d.queue.Paths() }

// Stats counts what recovery has done so far.
func (d *Disk) Stats() Stats { return d.queue.Stats() }

// Reservations returns the disk's persistent reservations.
func (d *Disk) Reservations() Reservations { return d.queue.Reservations() }

// Sync makes durable every write that has returned.
func (d *Disk) Sync(ctx context.Context) error { return d.queue.Sync(ctx) }

// Reset sends a task management function.
func (d *Disk) Reset(ctx context.Context, scope ResetScope) error {
	return d.queue.shared.mailbox.reset(ctx, scope)
}

// ReadAt implements [io.ReaderAt].
func (d *Disk) ReadAt(p []byte, offset int64) (int, error) {
	return d.ReadAtContext(context.Background(), p, offset)
}

// WriteAt implements [io.WriterAt].
func (d *Disk) WriteAt(p []byte, offset int64) (int, error) {
	return d.WriteAtContext(context.Background(), p, offset)
}

// ReadAtContext is ReadAt with a context.
func (d *Disk) ReadAtContext(ctx context.Context, p []byte, offset int64) (int, error) {
	size := d.Size()
	if offset < 0 {
		return 0, outOfRange(offset, int64(len(p)), size)
	}
	n, err := d.transfer(ctx, OpRead, p[:min(int64(len(p)), max(size-offset, 0))], offset)
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

// WriteAtContext is WriteAt with a context. It writes nothing unless all of p fits.
func (d *Disk) WriteAtContext(ctx context.Context, p []byte, offset int64) (int, error) {
	head, body, err := d.split(offset, int64(len(p)))
	if err == nil {
		err = d.writePartialBlock(ctx, p[:head], offset)
	}
	if err != nil {
		return 0, err
	}
	if n, err := d.transfer(ctx, OpWrite, p[head:head+body], offset+head); err != nil {
		return int(head) + n, err
	}
	if err := d.writePartialBlock(ctx, p[head+body:], offset+head+body); err != nil {
		return int(head + body), err
	}
	return len(p), nil
}

// Discard lets the disk forget the whole blocks within a range, which may then read as anything. It
// fails with [errors.ErrUnsupported] unless [Info.Thin].
func (d *Disk) Discard(ctx context.Context, offset, length int64) error {
	head, body, err := d.split(offset, length)
	if err != nil {
		return err
	}
	return d.erase(ctx, OpDiscard, offset+head, body)
}

// WriteZeroes makes a range read as zeros, and frees its space where the disk can.
func (d *Disk) WriteZeroes(ctx context.Context, offset, length int64) error {
	head, body, err := d.split(offset, length)
	if err == nil {
		err = d.writePartialBlock(ctx, make([]byte, head), offset)
	}
	if err == nil {
		err = d.erase(ctx, OpWriteZeroes, offset+head, body)
	}
	if err == nil {
		err = d.writePartialBlock(ctx, make([]byte, length-head-body), offset+head+body)
	}
	return err
}

// Do sends a command of at most [Info.MaxTransfer] bytes, and returns how many it moved. The command is sent
// again if the disk says that it has not run. If that is unknown, as after a lost session, a command with In
// is sent again, and any other fails with [ErrInterrupted].
func (d *Disk) Do(ctx context.Context, c Command) (int, error) {
	if err := c.check(d.info().MaxTransfer); err != nil {
		return 0, err
	}
	l, err := d.buffers.borrow(ctx, len(c.In)+len(c.Out))
	if err != nil {
		return 0, err
	}
	l.Op = OpCommand
	l.Command = Command{CDB: l.cdb[:copy(l.cdb[:], c.CDB)], In: l.buffer[:len(c.In)], Out: l.buffer[:copy(l.buffer, c.Out)]}
	clear(l.Command.In)
	if !d.run(ctx, l) {
		return 0, ctx.Err()
	}
	defer d.buffers.giveBack(l)
	copy(c.In, l.buffer[:l.Transferred])
	return l.Transferred, l.Err
}

// split returns how much of a range lies before its first block boundary, and how much in whole blocks.
func (d *Disk) split(offset, length int64) (head, body int64, err error) {
	info := d.info()
	if offset < 0 || length < 0 || length > info.Size-offset {
		return 0, 0, outOfRange(offset, length, info.Size)
	}
	mask := int64(info.BlockSize - 1)
	head = min(-offset&mask, length)
	return head, (length - head) &^ mask, nil
}

// run submits a loan's request, and reports whether it finished before ctx ended. If not, the caller must not
// touch the loan again: the owner gives it back when the request has ended.
func (d *Disk) run(ctx context.Context, l *loan) bool {
	d.queue.shared.mailbox.start(&l.Request)
	return d.await(ctx, l)
}

func (d *Disk) await(ctx context.Context, l *loan) bool {
	if await(ctx, &l.Request) {
		return true
	}
	d.queue.shared.mailbox.abandon(&l.Request, func() { d.buffers.giveBack(l) })
	return false
}

func (d *Disk) erase(ctx context.Context, op Op, offset, length int64) error {
	if length == 0 {
		return nil
	}
	l, err := d.buffers.borrow(ctx, 0)
	if err != nil {
		return err
	}
	l.Op, l.Offset, l.Length = op, offset, length
	if !d.run(ctx, l) {
		return ctx.Err()
	}
	defer d.buffers.giveBack(l)
	return l.Err
}

// writePartialBlock writes part of one block. Borrowing all the memory keeps every other write out meanwhile.
func (d *Disk) writePartialBlock(ctx context.Context, part []byte, offset int64) error {
	if len(part) == 0 {
		return nil
	}
	l, err := d.buffers.borrow(ctx, defaultMemory)
	if err != nil {
		return err
	}
	blockSize := int64(d.info().BlockSize)
	l.Op, l.Offset, l.Data = OpRead, offset&^(blockSize-1), l.buffer[:blockSize]
	if !d.run(ctx, l) {
		return ctx.Err()
	}
	if l.Err == nil {
		copy(l.Data[offset-l.Offset:], part)
		l.Op = OpWrite
		if !d.run(ctx, l) {
			return ctx.Err()
		}
	}
	defer d.buffers.giveBack(l)
	return l.Err
}

// transfer reads the blocks that hold p, or writes whole blocks, several commands at a time. It
// returns how many bytes succeeded from the start.
func (d *Disk) transfer(ctx context.Context, op Op, p []byte, offset int64) (n int, err error) {
	if len(p) == 0 {
		return 0, nil
	}
	mask := int64(d.info().BlockSize - 1)
	next, end := offset&^mask, (offset+int64(len(p))+mask)&^mask
	var ring [commandsPerCall]*loan
	for started, ended := 0, 0; ended < started || next < end && err == nil; {
		// Start another command if there is a buffer for it. A call that has one must not wait for a second,
		// or two calls could wait for each other.
		var l *loan
		switch size := int(min(end-next, maxChunk/2)); {
		case size == 0 || err != nil || started-ended == commandsPerCall:
		case started > ended:
			l = d.buffers.tryBorrow(size)
		default:
			if l, err = d.buffers.borrow(ctx, size); err != nil {
				return n, err
			}
		}
		if l != nil {
			l.Op, l.Offset, l.Data = op, next, l.buffer
			if op == OpWrite {
				copy(l.Data, p[next-offset:])
			}
			ring[started%commandsPerCall] = l
			started, next = started+1, next+int64(len(l.Data))
			d.queue.shared.mailbox.start(&l.Request)
			continue
		}

		// Otherwise wait for the oldest command.
		l = ring[ended%commandsPerCall]
		ended++
		if !d.await(ctx, l) {
			err = cmp.Or(err, ctx.Err())
			continue
		}
		err = cmp.Or(err, l.Err)
		if err == nil && op == OpRead {
			n += copy(p[n:], l.Data[max(offset-l.Offset, 0):])
		} else if err == nil {
			n += len(l.Data)
		}
		d.buffers.giveBack(l)
	}
	return n, err
}
