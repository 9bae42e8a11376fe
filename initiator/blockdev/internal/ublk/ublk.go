// Package ublk serves a disk through Linux's user-space block driver.
package ublk

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/initiator/blockdev/internal/block"
	"github.com/goiser/goiser/internal/uring"
)

const (
	// timeoutMilliseconds is the device's io_timeout. If a server dies with a request on every tag, the driver
	// notices only when one times out. While the server lives a timeout does nothing, so a short one costs
	// nothing.
	timeoutMilliseconds = "1000"
	// quiesceTimeout is how long Resume waits for the driver to notice that. It is enough even for the
	// kernel's default io_timeout.
	quiesceTimeout = 45 * time.Second
)

// Server serves one ublk device.
type Server struct {
	device *Device
	char   int
	queues []*queue
	done   chan struct{}
	errs   []error // By queue.

	failures block.Failures

	// control guards stopped. No command is sent to a stopped device, because another device may have its
	// number by then, and because resizing a stopped device crashes the first kernels that can resize at all.
	control sync.Mutex
	stopped bool
}

// Serve makes a device for disks, which are queues to one disk, and owns them until Close returns.
func Serve(label string, geometry block.Geometry, layout block.QueueLayout, disks []*initiator.Queue) (*Server, error) {
	d, err := add(label, geometry, layout)
	if err != nil {
		return nil, err
	}
	s, err := d.serve(cmdStart, disks)
	if err != nil {
		return nil, errors.Join(err, d.Remove())
	}
	_ = os.WriteFile(filepath.Join(block.SysDir(d.Path()), "queue/io_timeout"), []byte(timeoutMilliseconds), 0)
	if err := block.MakeNode(d.Path(), block.SysDir(d.Path()), unix.S_IFBLK); err != nil {
		return nil, errors.Join(err, s.Stop(), s.Close())
	}
	awaitPartitions(d.Path(), block.SysDir(d.Path()), scanTimeout, s.done)
	return s, nil
}

// Resume serves a device whose server has died, and returns its size. The driver issues again what
// was in flight. After a failure the device still waits.
func (d *Device) Resume(geometry block.Geometry, disks []*initiator.Queue) (s *Server, size int64, err error) {
	if size, err = d.check(geometry); err != nil {
		return nil, 0, err
	}
	err = block.RetryBusy(quiesceTimeout, func() error { return d.driver.tell(cmdStartRecovery, d.info.id, 0) })
	// EINVAL from a quiesced device means that an earlier attempt has started the recovery already.
	if err != nil && (!errors.Is(err, unix.EINVAL) || d.info.state != stateQuiesced) {
		return nil, 0, fmt.Errorf("take over %s: %w", d.Path(), err)
	}
	s, err = d.serve(cmdEndRecovery, disks)
	return s, size, err
}

// serve starts the queues, and sends start once they have fetched every tag.
func (d *Device) serve(start command, disks []*initiator.Queue) (*Server, error) {
	starter, err := d.driver.open()
	if err != nil {
		return nil, err
	}
	s := &Server{device: d, done: make(chan struct{}), errs: make([]error, len(disks))}
	if err := s.prepare(disks); err != nil {
		starter.close()
		return nil, err
	}
	fetched := make(chan error, len(disks))
	go s.run(fetched)
	for range disks {
		err = cmp.Or(err, <-fetched)
	}
	if err != nil {
		// The start would wait for those tags for as long as this process lives.
		starter.close()
		return nil, fmt.Errorf("start %s: %w", d.Path(), s.Close())
	}

	started := make(chan error, 1)
	go func() {
		defer starter.close()
		started <- starter.send(start, controlCommand{device: d.info.id, data: uint64(os.Getpid())}, forever)
	}()
	select {
	case err = <-started:
		err = explainStart(err, inPIDNamespace())
	case <-s.done:
		err = errors.New("its queues ended")
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start %s: %w", d.Path(), err), s.Close())
	}
	return s, nil
}

// prepare makes the queues, and maps their descriptors only when nothing else is left to fail. The
// mapping ties the device to this process. Linux 6.1 and 6.12 undo that only for a server whose queues
// have fetched their tags, so a resume that failed in between could never be tried again.
func (s *Server) prepare(disks []*initiator.Queue) (err error) {
	defer func() {
		if err != nil {
			for _, q := range s.queues {
				q.release()
			}
		}
	}()
	layout := s.device.QueueLayout()
	for i, disk := range disks {
		ring, err := uring.New(layout.Depth+1, uring.LockedThread)
		if err != nil {
			return err
		}
		s.queues = append(s.queues, &queue{
			driver: s.device.driver, number: uint16(i), bufferSize: layout.BufferSize, ring: ring,
			disk: disk, requests: make([]initiator.Request, layout.Depth), failures: &s.failures,
		})
	}
	name := fmt.Sprintf("ublkc%d", s.device.info.id)
	if err := block.MakeNode("/dev/"+name, charClass+name, unix.S_IFCHR); err != nil {
		return err
	}
	if s.char, err = unix.Open("/dev/"+name, unix.O_RDWR|unix.O_CLOEXEC, 0); err != nil {
		return fmt.Errorf("open /dev/%s: %w", name, err)
	}
	for _, q := range s.queues {
		if err := q.mapDescriptors(s.char); err != nil {
			_ = unix.Close(s.char)
			return err
		}
	}
	return nil
}

func (s *Server) run(fetched chan<- error) {
	var running sync.WaitGroup
	for i, q := range s.queues {
		running.Go(func() {
			s.errs[i] = q.serve(fetched)
			if s.errs[i] != nil {
				s.abandon()
			}
		})
	}
	running.Wait()
	close(s.done)
}

func (s *Server) abandon() {
	for _, q := range s.queues {
		q.abandon()
	}
}

// Path returns the device's path.
func (s *Server) Path() string { return s.device.Path() }

// Done is closed when the device has gone, or serving it has failed.
func (s *Server) Done() <-chan struct{} { return s.done }

// Grow enlarges the device, or returns [errors.ErrUnsupported].
func (s *Server) Grow(size int64) error {
	if s.device.info.features&featureUpdateSize == 0 {
		return fmt.Errorf("this kernel cannot resize a ublk device: %w", errors.ErrUnsupported)
	}
	s.control.Lock()
	defer s.control.Unlock()
	if s.stopped {
		return unix.ENODEV
	}
	return s.device.driver.tell(cmdUpdateSize, s.device.info.id, uint64(size>>sectorShift))
}

// Failures returns the count of failed requests, and the latest error.
func (s *Server) Failures() *block.Failures { return &s.failures }

// Stop ends the block device, once the requests in flight are done.
func (s *Server) Stop() (err error) {
	s.control.Lock()
	defer s.control.Unlock()
	if !s.stopped {
		err = s.device.Stop()
		s.stopped = err == nil
	}
	return err
}

// Close stops serving, and returns the failure that ended it earlier, if any. A block device that
// is still there waits for [Device.Resume] or [Device.Remove].
func (s *Server) Close() error {
	s.abandon()
	<-s.done
	var now deviceInfo
	stopped := exchange(s.device.driver, cmdGetInfo, s.device.info.id, &now) == nil && now.state == stateDead
	_ = unix.Close(s.char)
	if stopped {
		return errors.Join(errors.Join(s.errs...), s.device.Remove())
	}
	return errors.Join(s.errs...)
}
