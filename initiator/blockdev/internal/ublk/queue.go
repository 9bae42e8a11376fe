package ublk

import (
	"fmt"
	"os"
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/initiator/blockdev/internal/block"
	"github.com/goiser/goiser/internal/reactor"
	"github.com/goiser/goiser/internal/uring"
)

// diskReady marks the completion of the poll on the initiator's descriptor. All others carry a tag.
const diskReady = maxDepth

// queue joins one of the device's hardware queues to a queue of the initiator. The driver copies
// straight to and from each tag's part of the initiator's registered memory.
type queue struct {
	driver     driver
	number     uint16
	bufferSize int
	disk       *initiator.Queue
	requests   []initiator.Request // By tag.
	abandoned  atomic.Bool
	failures   *block.Failures

	ring        *uring.Ring
	char        int // The character device.
	mapped      []byte
	descriptors []descriptor // They lie in mapped.
	liveTags    int
	polling     bool
	slice       reactor.TimeSlice
}

// mapDescriptors maps the queue's part of the character device.
func (q *queue) mapDescriptors(char int) (err error) {
	const descriptorSize = int(unsafe.Sizeof(descriptor{}))
	page := os.Getpagesize()
	stride := (maxDepth*descriptorSize + page - 1) / page * page
	q.mapped, err = unix.Mmap(char, int64(q.number)*int64(stride), len(q.requests)*descriptorSize,
		unix.PROT_READ, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return fmt.Errorf("map a queue's descriptors: %w", err)
	}
	q.char, q.descriptors = char, unsafe.Slice((*descriptor)(unsafe.Pointer(&q.mapped[0])), len(q.requests))
	return nil
}

// release frees the ring, and the descriptors if they were mapped.
func (q *queue) release() {
	q.ring.Close()
	if q.mapped != nil {
		_ = unix.Munmap(q.mapped)
	}
}

// serve first sends a fetch for every tag, even after abandon, and reports on the channel whether that worked.
// It then serves requests, until the driver has taken back every tag or abandon is called.
func (q *queue) serve(fetched chan<- error) error {
	// The driver ties each tag to the thread that fetches it. That thread is never unlocked, so it ends when
	// this goroutine does, and no other goroutine runs on it.
	runtime.LockOSThread()
	defer q.release()

	for tag := range q.requests {
		q.push(cmdFetch, tag, 0)
	}
	q.liveTags = len(q.requests)
	var err error
	for err == nil && q.ring.Queued() > 0 {
		err = q.exchange(0)
	}
	fetched <- err
	for err == nil && q.liveTags > 0 && !q.abandoned.Load() {
		err = q.turn()
	}
	return err
}

// abandon makes serve return. To the driver that looks like the server's death.
func (q *queue) abandon() {
	q.abandoned.Store(true)
	q.disk.Wake()
}

// turn hands back what the disk has finished and takes new requests, in one system call.
func (q *queue) turn() error {
	var timeout time.Duration
	finished := q.disk.Poll()
	for _, r := range finished {
		q.push(cmdCommitAndFetch, r.Tag, q.result(r))
	}
	if len(finished) == 0 {
		q.slice.Renew(time.Now()) // No request waits for this thread now.
		timeout = q.arm()
	}
	return q.exchange(timeout)
}

// exchange submits what was pushed, and begins the requests that arrive within the timeout.
func (q *queue) exchange(timeout time.Duration) error {
	if err := q.ring.Enter(timeout); err != nil {
		return err
	}
	for c, ok := q.ring.Pop(); ok; c, ok = q.ring.Pop() {
		switch {
		case c.Tag == diskReady:
			q.polling = false
		case c.Result == 0:
			q.begin(int(c.Tag))
		case c.Result == -int32(unix.ENODEV):
			q.liveTags--
		default:
			return fmt.Errorf("fetch a request: %w", unix.Errno(-c.Result))
		}
	}
	return nil
}

// arm makes the ring wake for the disk too, and returns how long it may sleep.
func (q *queue) arm() time.Duration {
	fd, deadline, idle := q.disk.Arm()
	if !idle || q.abandoned.Load() {
		return 0
	}
	if !q.polling {
		q.ring.Poll(fd, diskReady)
		q.polling = true
	}
	return time.Until(deadline)
}

func (q *queue) begin(tag int) {
	d, r := q.descriptors[tag], &q.requests[tag]
	*r = initiator.Request{Tag: tag, Offset: int64(d.firstSector) << sectorShift}
	length := int64(d.sectors) << sectorShift
	switch uint8(d.opAndFlags) {
	case opRead:
		r.Op, r.Data = initiator.OpRead, q.buffer(tag)[:length]
	case opWrite:
		r.Op, r.Data, r.FUA = initiator.OpWrite, q.buffer(tag)[:length], d.opAndFlags&flagFUA != 0
	case opFlush:
		r.Op, r.Offset = initiator.OpFlush, 0
	case opDiscard:
		r.Op, r.Length = initiator.OpDiscard, length
	case opWriteZeroes:
		r.Op, r.Length, r.KeepAllocated = initiator.OpWriteZeroes, length, d.opAndFlags&flagNoUnmap != 0
	default:
		q.push(cmdCommitAndFetch, tag, -int32(unix.EOPNOTSUPP))
		return
	}
	q.disk.Submit(r)
}

func (q *queue) buffer(tag int) []byte {
	return q.disk.Memory()[tag*q.bufferSize:][:q.bufferSize]
}

func (q *queue) push(c command, tag int, result int32) {
	*uring.Command[ioCommand](q.ring, q.char, q.driver.encode(c), uint64(tag)) = ioCommand{
		queue: q.number, tag: uint16(tag), result: result, address: uint64(uintptr(unsafe.Pointer(&q.buffer(tag)[0]))),
	}
}

// result is a count of bytes, or the error that a SCSI disk would give.
func (q *queue) result(r *initiator.Request) int32 {
	if r.Err == nil {
		return int32(len(r.Data))
	}
	return -int32(q.failures.Record(r.Err))
}
