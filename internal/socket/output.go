package socket

import (
	"bytes"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/arena"
)

const (
	maxVectors = 1024 // IOV_MAX
	// copyBelow is the size under which copying bytes is cheaper than giving them an iovec of their own.
	copyBelow = 256
	// keptScratch is how much room for headers an idle connection holds on to.
	keptScratch = 4 << 10
)

// Mark is a position in the output stream: the count of bytes before it.
type Mark uint64

// output is the queue of bytes to send.
type output struct {
	pieces  [][]byte // Queued in order; those before next are sent.
	next    int
	scratch []byte // Backs the pieces that Append returned.
	growing bool   // Whether the last piece ends where scratch does.
	vectors []unix.Iovec

	queued, sent Mark
}

// Append queues n zero bytes and returns them, to be filled in before the next Flush.
func (o *output) Append(n int) []byte {
	if len(o.scratch)+n > cap(o.scratch) {
		// Queued pieces keep the old array alive until they are sent.
		o.scratch = make([]byte, 0, max(2*min(cap(o.scratch), 128<<10), n, 1<<10))
		o.growing = false
	}
	at := len(o.scratch)
	o.scratch = o.scratch[:at+n]
	added := o.scratch[at:]
	clear(added)
	if last := len(o.pieces) - 1; o.growing {
		o.pieces[last] = o.pieces[last][:len(o.pieces[last])+n]
	} else if n > 0 {
		o.pieces = append(o.pieces, added)
		o.growing = true
	}
	o.queued += Mark(n)
	return added
}

// Lend queues data without copying it. Call Queued afterwards, and leave data unchanged until Sent has reached
// that mark.
func (o *output) Lend(data []byte) {
	if len(data) < copyBelow {
		copy(o.Append(len(data)), data)
		return
	}
	o.pieces = append(o.pieces, data)
	o.growing = false
	o.queued += Mark(len(data))
}

// ReturnLoans copies all unsent bytes, so that no slice passed to Lend is read again.
func (o *output) ReturnLoans() {
	if o.Unsent() > 0 {
		unsent := bytes.Join(o.pieces[o.next:], nil)
		o.pieces, o.next, o.growing = append(o.pieces[:0], unsent), 0, false
	}
}

// MoveLoan copies the unsent part of lent to the same offset in spare, and sends it from there. The caller may
// then change lent. No other unsent slice passed to Lend may overlap it.
func (o *output) MoveLoan(lent, spare []byte) {
	for i := o.next; i < len(o.pieces); i++ {
		if offset, inside := arena.Offset(lent, o.pieces[i]); inside {
			o.pieces[i] = spare[offset:][:copy(spare[offset:], o.pieces[i])]
		}
	}
}

// Queued returns the end of everything queued so far.
func (o *output) Queued() Mark { return o.queued }

// Sent returns the end of what the kernel has taken.
func (o *output) Sent() Mark { return o.sent }

// Unsent returns the number of bytes that wait for a Flush.
func (o *output) Unsent() int { return int(o.queued - o.sent) }

// Flush sends as much as the socket takes now.
func (c *Conn) Flush() error {
	for c.Unsent() > 0 {
		batch := c.pieces[c.next:min(len(c.pieces), c.next+maxVectors)]
		offered := 0
		c.vectors = c.vectors[:0]
		for _, piece := range batch {
			vector := unix.Iovec{Base: &piece[0]}
			vector.SetLen(len(piece))
			c.vectors = append(c.vectors, vector)
			offered += len(piece)
		}
		message := unix.Msghdr{Iov: &c.vectors[0]}
		message.SetIovlen(len(c.vectors))
		n, _, errno := unix.RawSyscall(unix.SYS_SENDMSG, uintptr(c.fd), uintptr(unsafe.Pointer(&message)), unix.MSG_NOSIGNAL)
		if errno == unix.EAGAIN || errno == unix.EINTR {
			return nil
		}
		if errno != 0 {
			return fmt.Errorf("write to the peer: %w", errno)
		}
		c.advance(int(n))
		if int(n) < offered {
			return nil
		}
	}
	return nil
}

// advance drops the n bytes that were just sent.
func (o *output) advance(n int) {
	o.sent += Mark(n)
	if o.Unsent() == 0 {
		o.pieces, o.next, o.scratch, o.growing = o.pieces[:0], 0, o.scratch[:0], false
		return
	}
	for n >= len(o.pieces[o.next]) {
		n -= len(o.pieces[o.next])
		o.next++
	}
	o.pieces[o.next] = o.pieces[o.next][n:]
	// A queue that never empties must not grow for ever.
	if o.next > len(o.pieces)/2 {
		o.pieces = o.pieces[:copy(o.pieces, o.pieces[o.next:])]
		o.next = 0
	}
}

func (o *output) trim() {
	if o.Unsent() == 0 && cap(o.scratch) > keptScratch {
		o.pieces, o.scratch, o.vectors = nil, nil, nil
	}
}
