package lun

import (
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/uring"
)

const (
	// ringDepth bounds the transfers that one nexus has in the kernel.
	ringDepth = 128
	// ringBatch is how many transfers are gathered before the device gets them. A
	// longer batch saves calls, but then travels as one between the device and the
	// initiator, and each idles while the other works.
	ringBatch = 2
)

// ring runs a nexus's reads of files, and its direct writes, through io_uring on
// the owner's goroutine. Workers cannot keep a fast device busy: each that blocks
// in a system call keeps its processor until Go's scheduler notices.
//
// The ring only ever succeeds. A command that it cannot start at once, or that
// fails or falls short in it, is run afresh by the workers.
type ring struct {
	kernel   *uring.Ring
	flights  [ringDepth]flight // by tag
	free     []uint64
	gathered int // started, but not yet told to the kernel
}

// flight is a transfer that the kernel has. It holds its claim meanwhile.
type flight struct {
	claim
	durable bool
}

func (r *ring) inFlight() int {
	if r == nil {
		return 0
	}
	return ringDepth - len(r.free)
}

func (r *ring) busy() bool { return r.inFlight() > 0 }

// openRing reports whether the nexus has a ring, which it makes at the first need.
func (n *Nexus) openRing(log *zap.Logger) bool {
	if n.ring == nil && n.mayRing {
		kernel, err := uring.New(ringDepth, uring.AnyThread)
		if err != nil {
			log.Debug("no io_uring, so workers do this session's uncached I/O", zap.Error(err))
			n.mayRing = false
			return false
		}
		n.ring = &ring{kernel: kernel}
		for tag := range uint64(ringDepth) {
			n.ring.free = append(n.ring.free, tag)
		}
	}
	return n.ring != nil
}

// launch starts a command on the ring, if it can.
func (n *Nexus) launch(c *Command) bool {
	d, data, writing := c.disk(), c.Data, c.operation.traits&plainWrite != 0
	if d.file == nil || !writing && (c.operation.traits&plainRead == 0 || c.fua()) {
		return false
	}
	cl, durable := c.claim(c.extent), writing && !c.isCachedWrite()
	data = data[:cl.length]
	fd, ok := d.file.ReadDescriptor(data, cl.offset)
	if writing {
		fd, ok = d.file.WriteDescriptor(data, cl.offset, durable)
	}
	if !ok || !n.openRing(d.log) || len(n.ring.free) == 0 || !d.claims.tryAcquire(&cl, cl.shards()) {
		return false
	}
	if cl.check() != nil {
		d.claims.release(&cl, cl.shards())
		return false
	}
	r := n.ring
	tag := r.free[len(r.free)-1]
	r.free, r.flights[tag] = r.free[:len(r.free)-1], flight{cl, durable}
	if writing {
		r.kernel.Write(fd, data, cl.offset, tag)
	} else {
		r.kernel.Read(fd, data, cl.offset, tag)
	}
	if r.gathered++; r.gathered >= ringBatch {
		r.enter(0)
	}
	return true
}

func (r *ring) enter(patience time.Duration) {
	if err := r.kernel.Enter(patience); err != nil {
		panic(err) // the kernel may have the buffers, and nothing can get them back
	}
	r.gathered = r.kernel.Queued()
}

// land returns the commands that the ring has finished, and batches those that it has failed.
func (n *Nexus) land() (done queue) {
	r := n.ring
	for completion, ok := r.kernel.Pop(); ok; completion, ok = r.kernel.Pop() {
		f := r.flights[completion.Tag]
		r.free, r.flights[completion.Tag] = append(r.free, completion.Tag), flight{}
		d := f.path.disk
		d.claims.release(&f.claim, f.shards())
		if int64(completion.Result) != f.length {
			n.batch(f.owner)
			continue
		}
		if f.durable {
			f.owner.finish(d.flushSense(d.flusher.failure()))
		}
		done.push(f.owner)
	}
	return done
}

// Descriptor returns what turns readable when Collect has something that Wake
// will not announce, if there can be any.
func (n *Nexus) Descriptor() (fd int, ok bool) {
	if !n.ring.busy() {
		return 0, false
	}
	if n.ring.gathered > 0 {
		n.wake() // the kernel was short of memory, and the next Submit tries again
	}
	return n.ring.kernel.Descriptor(), true
}

// Trim gives back what an idle nexus can do without.
func (n *Nexus) Trim() {
	if n.ring != nil && !n.ring.busy() {
		n.ring.kernel.Close()
		n.ring = nil
	}
}
