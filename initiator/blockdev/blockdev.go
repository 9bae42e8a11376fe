// Package blockdev makes a remote disk a Linux block device, served by the calling process.
//
// The kernel writes the device's dirty pages back through that process, so the process must never wait
// for write-back itself. Package attach can do the first two of these for you:
//
//   - Set PR_SET_IO_FLUSHER before the program starts, since only then do all of its threads have it.
//   - Lock its memory.
//   - Keep its files off the device.
//   - Do not open the device from it. If it were killed, its exit would wait for writes that nobody serves.
package blockdev

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/initiator/blockdev/internal/block"
	"github.com/goiser/goiser/initiator/blockdev/internal/loop"
	"github.com/goiser/goiser/initiator/blockdev/internal/ublk"
)

const (
	watchInterval = 250 * time.Millisecond
	// failureLogInterval is the least time between two lines about failed requests.
	failureLogInterval = 10 * time.Second
)

// errDenied marks a refusal by the kernel to make a device, as opposed to one on the way to the disk.
var errDenied = errors.New("a security policy forbids the device")

// Options configure a device.
type Options struct {
	// Label names the device to the kernel, for [Find], [Remove] and a later [Attach]. It is a file
	// name, and no two running processes may use the same one.
	Label string
	// Frontend defaults to Ublk where that works, and to Loop elsewhere.
	Frontend Frontend
	// ReadOnly refuses writes even if the disk would take them.
	ReadOnly bool
	// Queues is how many threads serve a ublk device, each with sessions of its own. It defaults to
	// one for every two processors, up to four, and is cut down to the number of processors.
	Queues int
	// Initiator configures each queue. Its ISID must be the same for every Attach with this Label.
	Initiator initiator.Options
	// Verify may refuse the disk before any I/O is sent to it. Without it, a resumed device is
	// joined to any disk that is large enough.
	Verify func(initiator.Info) error
}

// Device is an attached disk. Its methods are safe for concurrent use.
type Device struct {
	label    string
	frontend Frontend
	readOnly bool
	resumed  bool
	logger   *zap.Logger
	queues   []*initiator.Queue
	server   server
	size     atomic.Int64

	watching  sync.WaitGroup
	closeOnce sync.Once
	closeErr  error
}

// Attach makes a device for the disk at url, and returns once it works. If a process that died has
// left one with the same label, a ublk device is resumed, with the queues that it had, and a loop
// device is replaced unless it is in use. The context bounds only the attaching.
func Attach(ctx context.Context, url string, options Options) (*Device, error) {
	if options.Label == "" || options.Queues < 0 || options.Queues > MaxQueues {
		return nil, fmt.Errorf("a device needs a label, and at most %d queues", MaxQueues)
	}
	if err := options.Frontend.Check(); err != nil {
		return nil, err
	}
	orphan, err := adopt(options.Label, options.Frontend)
	if err != nil {
		return nil, err
	}
	frontend := cmp.Or(options.Frontend, Ublk)
	if options.Frontend == "" && Ublk.Check() != nil {
		frontend = Loop
	}
	d, err := attach(ctx, url, options, frontend, orphan)
	// A policy may allow the driver's control device, and yet forbid the devices that it makes.
	if errors.Is(err, errDenied) && frontend == Ublk && options.Frontend == "" && Loop.Check() == nil {
		options.logger().Warn("cannot use ublk, so using loop", zap.Error(err))
		return attach(ctx, url, options, Loop, nil)
	}
	return d, err
}

func (o Options) logger() *zap.Logger { return cmp.Or(o.Initiator.Logger, zap.NewNop()) }

func attach(ctx context.Context, url string, options Options, frontend Frontend, orphan *ublk.Device) (*Device, error) {
	d := &Device{label: options.Label, frontend: frontend, resumed: orphan != nil, logger: options.logger()}
	layout := options.layout(d.frontend)
	if orphan != nil {
		layout = orphan.QueueLayout()
	}
	err := d.connect(ctx, url, options, layout)
	if err == nil {
		err = d.serve(ctx, options, layout, orphan)
	}
	if err != nil {
		d.disconnect()
		return nil, err
	}
	d.watching.Go(d.followSize)
	d.watching.Go(d.logFailures)
	return d, nil
}

func (d *Device) connect(ctx context.Context, url string, options Options, layout block.QueueLayout) error {
	for i := range layout.Queues {
		o := options.Initiator
		o.Depth = layout.Depth
		if o.ISID != [6]byte{} {
			o.ISID[2] ^= byte(i) // This byte tells the queues apart. Each numbers its own sessions in the next.
		}
		q, err := initiator.OpenQueue(ctx, url, layout.Depth*layout.BufferSize, o)
		if err != nil {
			return err
		}
		d.queues = append(d.queues, q)
		if first, this := d.queues[0].Info(), q.Info(); this.NAA != first.NAA || this.Serial != first.Serial {
			return fmt.Errorf("%w: two logins to one URL reached different disks; name one server in it", initiator.ErrIdentityChanged)
		}
	}
	if options.Verify != nil {
		return options.Verify(d.queues[0].Info())
	}
	return nil
}

func (d *Device) disconnect() {
	var closing sync.WaitGroup
	for _, q := range d.queues {
		closing.Go(func() { _ = q.Close() }) // A logout that fails loses nothing.
	}
	closing.Wait()
}

func (d *Device) serve(ctx context.Context, options Options, layout block.QueueLayout, orphan *ublk.Device) (err error) {
	info := d.queues[0].Info()
	d.readOnly = info.ReadOnly || options.ReadOnly
	geometry := block.Geometry{
		Size: info.Size, BlockSize: info.BlockSize, PhysicalBlockSize: max(info.PhysicalBlockSize, info.BlockSize),
		ReadOnly: d.readOnly, Rotational: info.Rotational,
		DiscardSize: max(int(info.DiscardGranularity), info.BlockSize),
		Discards:    info.Thin, Zeroes: info.WriteSame, Holes: info.ZeroingFrees,
	}
	if orphan != nil {
		d.server, geometry.Size, err = orphan.Resume(geometry, d.queues)
	} else {
		err = d.create(ctx, geometry, layout)
	}
	d.size.Store(geometry.Size)
	return err
}

// create makes a new device. The kernel reads its partition table first, which waits as any I/O does.
func (d *Device) create(ctx context.Context, geometry block.Geometry, layout block.QueueLayout) (err error) {
	stopAbort := context.AfterFunc(ctx, d.abort)
	if d.frontend == Ublk {
		d.server, err = ublk.Serve(d.label, geometry, layout, d.queues)
	} else {
		d.server, err = loop.Serve(d.label, geometry, layout, d.queues[0])
	}
	aborted := !stopAbort()
	if aborted && err == nil {
		return errors.Join(ctx.Err(), d.server.Stop(), d.server.Close())
	}
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w: %w", errDenied, err)
	}
	return err
}

// followSize grows the device when its disk grows. It never shrinks the device, which may be in use.
func (d *Device) followSize() {
	ticker := time.NewTicker(watchInterval)
	defer ticker.Stop()
	tried := d.Size()
	for {
		select {
		case <-d.Done():
			return
		case <-ticker.C:
		}
		// A queue refuses I/O past the size that it has seen, so use the smallest.
		size := d.queues[0].Info().Size
		for _, q := range d.queues[1:] {
			size = min(size, q.Info().Size)
		}
		if size == tried {
			continue
		}
		tried = size
		if size <= d.Size() {
			d.logger.Warn("the disk has changed size, and the device keeps its own", zap.Int64("size", size))
		} else if err := d.server.Grow(size); err != nil {
			d.logger.Warn("the disk has grown; attach it again to use the space", zap.Int64("size", size), zap.Error(err))
		} else {
			d.size.Store(size)
			d.logger.Info("the device has grown", zap.Int64("size", size))
		}
	}
}

// logFailures logs why requests have failed, since an application often gets only EIO. It has a goroutine of
// its own, because the threads that serve the device must not wait for a log.
func (d *Device) logFailures() {
	failures := d.server.Failures()
	var logged int64
	pause := watchInterval
	for {
		select {
		case <-d.Done():
			return
		case <-time.After(pause):
		}
		pause = watchInterval
		if count := failures.Count(); count > logged {
			d.logger.Warn("requests have failed", zap.Int64("count", count-logged), zap.NamedError("last", failures.Last()))
			logged, pause = count, failureLogInterval
		}
	}
}

// Path returns the device's path in /dev.
func (d *Device) Path() string { return d.server.Path() }

// Frontend returns the front end in use.
func (d *Device) Frontend() Frontend { return d.frontend }

// Size returns the device's size in bytes. It differs from the disk's if it could not follow that.
func (d *Device) Size() int64 { return d.size.Load() }

// ReadOnly reports whether the device refuses writes.
func (d *Device) ReadOnly() bool { return d.readOnly }

// Resumed reports whether the device was taken over from a process that died.
func (d *Device) Resumed() bool { return d.resumed }

// Failures returns how many of the kernel's requests have failed.
func (d *Device) Failures() int64 { return d.server.Failures().Count() }

// Queues returns the device's queues. The device owns them, so call only those of their methods
// that are safe from any goroutine.
func (d *Device) Queues() []*initiator.Queue { return d.queues }

// Done is closed when the device is no longer served, whatever the cause. Call Close then.
func (d *Device) Done() <-chan struct{} { return d.server.Done() }
