package lun

import (
	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/uring"
	"github.com/goiser/goiser/internal/wait"
	"github.com/goiser/goiser/target/internal/async"
)

const (
	// maxFlights bounds the transfers that one nexus has in flight.
	maxFlights = min(128, async.MaxTransfers)
	// ringBatch is how many transfers are gathered before the device gets them. A
	// longer batch saves calls, but then travels as one between the device and the
	// initiator, and each idles while the other works.
	ringBatch = 2
)

// flights are the reads and writes that a nexus's owner starts and ends itself:
// through io_uring for a file, and through a pipe for an async.Backend. Workers
// cannot keep fast storage busy, as waking them costs more than the transfer.
//
// A flight only ever succeeds. A command that cannot be launched at once, or that
// fails or falls short, is run afresh by the workers.
type flights struct {
	table []flight // by tag
	free  []uint32

	// These are made at the first need.
	ring *uring.Ring
	pipe *async.Pipe

	noRing   bool // it is forbidden
	gathered int  // in the ring, but not yet told to the kernel
	piped    int
}

// flight is a transfer, which holds its claim meanwhile.
type flight struct {
	claim
	durable bool
	end     async.End // nil in the ring
}

func (fs *flights) count() int { return len(fs.table) - len(fs.free) }

func (fs *flights) ringed() int { return fs.count() - fs.piped }

// launch starts a command as a flight, if it can.
func (fs *flights) launch(c *Command) bool {
	d, writing := c.disk(), c.operation.traits&plainWrite != 0
	if d.file == nil && d.async == nil || !writing && (c.operation.traits&plainRead == 0 || c.fua()) || fs.count() == maxFlights {
		return false
	}
	f := flight{claim: c.claim(c.extent), durable: writing && !c.isCachedWrite()}
	if f.length == 0 || !d.claims.tryAcquire(&f.claim, f.shards()) {
		return false
	}
	if len(fs.free) == 0 {
		fs.free, fs.table = append(fs.free, uint32(len(fs.table))), append(fs.table, flight{})
	}
	last := len(fs.free) - 1
	t := async.Transfer{Write: writing, Data: c.blocks(), Offset: f.offset, Tag: fs.free[last]}
	if f.check() != nil || !fs.startInRing(&f, t) && !fs.startPiped(&f, t) {
		d.claims.release(&f.claim, f.shards())
		return false
	}
	fs.free, fs.table[t.Tag] = fs.free[:last], f
	return true
}

func (fs *flights) startInRing(f *flight, t async.Transfer) bool {
	d := f.path.disk
	if d.file == nil || fs.noRing {
		return false
	}
	fd, ok := d.file.ReadDescriptor(t.Data, t.Offset)
	if t.Write {
		fd, ok = d.file.WriteDescriptor(t.Data, t.Offset, f.durable)
	}
	if !ok || !fs.openRing(d.log) {
		return false
	}
	if t.Write {
		fs.ring.Write(fd, t.Data, t.Offset, uint64(t.Tag))
	} else {
		fs.ring.Read(fd, t.Data, t.Offset, uint64(t.Tag))
	}
	if fs.gathered++; fs.gathered >= ringBatch {
		fs.submit()
	}
	return true
}

func (fs *flights) openRing(log *zap.Logger) bool {
	if fs.ring == nil {
		var err error
		if fs.ring, err = uring.New(maxFlights, uring.AnyThread); err != nil {
			log.Debug("no io_uring, so workers do this session's uncached I/O", zap.Error(err))
			fs.noRing = true
		}
	}
	return fs.ring != nil
}

func (fs *flights) startPiped(f *flight, t async.Transfer) bool {
	d := f.path.disk
	if d.async != nil && fs.pipe == nil {
		fs.pipe, _ = async.NewPipe() // Workers need no descriptors.
	}
	if d.async == nil || fs.pipe == nil {
		return false
	}
	t.Pipe = fs.pipe.Writer
	if f.end = d.async.Start(t); f.end != nil {
		fs.piped++
	}
	return f.end != nil
}

// submit tells the kernel of what the ring has gathered.
func (fs *flights) submit() {
	if fs.gathered == 0 {
		return
	}
	if err := fs.ring.Enter(0); err != nil {
		panic(err) // the kernel may have the buffers, and nothing can get them back
	}
	fs.gathered = fs.ring.Queued()
}

// landAll returns the commands whose flights have succeeded, and batches those whose have failed.
func (n *Nexus) landAll() (done queue) {
	fs := &n.flights
	for fs.ringed() > 0 {
		completion, ok := fs.ring.Pop()
		if !ok {
			break
		}
		n.land(uint32(completion.Tag), int(completion.Result), &done)
	}
	if fs.piped > 0 {
		for _, outcome := range fs.pipe.Take() {
			n.land(outcome.Tag, int(outcome.Result), &done)
		}
	}
	return done
}

func (n *Nexus) land(tag uint32, result int, done *queue) {
	fs := &n.flights
	f := fs.table[tag]
	fs.free, fs.table[tag] = append(fs.free, tag), flight{}
	succeeded := int64(result) == f.length
	if f.end != nil {
		succeeded = f.end(result, int(f.length))
		fs.piped--
	}
	d := f.path.disk
	if d.claims.release(&f.claim, f.shards()); !succeeded {
		n.batch(f.owner)
		return
	}
	if f.durable {
		f.owner.finish(d.flushSense(d.flusher.failure()))
	}
	done.push(f.owner)
}

// AppendInterests adds what turns readable when Collect has something that Wake
// will not announce.
func (n *Nexus) AppendInterests(to []wait.Interest) []wait.Interest {
	fs := &n.flights
	if fs.ringed() > 0 { // With some still gathered the kernel is short of memory, and needs another Submit.
		to = append(to, wait.Interest{FD: fs.ring.Descriptor(), Readable: true, Writable: fs.gathered > 0})
	}
	if fs.piped > 0 {
		to = append(to, wait.Interest{FD: fs.pipe.Reader, Readable: true})
	}
	return to
}

// Trim gives back what an idle nexus can do without.
func (n *Nexus) Trim() {
	fs := &n.flights
	if fs.count() > 0 {
		return
	}
	if fs.ring != nil {
		fs.ring.Close()
	}
	if fs.pipe != nil {
		fs.pipe.Close()
	}
	*fs = flights{noRing: fs.noRing}
}
