package ublk

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/uring"
)

// forever is the timeout of a command that may wait for I/O, which has timeouts of its own.
const forever = 100 * 365 * 24 * time.Hour

// driver sends control commands. Each gets a ring of its own, so one that blocks delays no other.
type driver struct {
	legacy bool
}

func findDriver() (driver, error) {
	return driverFor(exchange(driver{}, cmdGetFeatures, anyDevice, new(uint64)))
}

// driverFor interprets the outcome of a command that only newer drivers know.
func driverFor(err error) (driver, error) {
	// The command's own result is a bare number; anything else failed before it was sent.
	_, sent := err.(unix.Errno) //nolint:errorlint // See above.
	switch {
	case sent && errors.Is(err, fs.ErrPermission):
		return driver{}, fmt.Errorf("send a command to %s: %w (let SELinux, or another security module, allow io_uring commands)", controlPath, err)
	case sent:
		return driver{legacy: true}, nil
	case errors.Is(err, fs.ErrNotExist):
		return driver{}, errors.New("there is no " + controlPath + " (run modprobe ublk_drv, on Linux 6.0 or later)")
	}
	return driver{}, err
}

func (d driver) encode(c command) uint32 {
	if d.legacy {
		return uint32(uint8(c))
	}
	return uint32(c)
}

// tell sends a command whose argument is a number.
func (d driver) tell(c command, device uint32, data uint64) error {
	return d.send(c, controlCommand{device: device, data: data}, forever)
}

// exchange sends a command that reads or fills *buffer.
func exchange[T any](d driver, c command, device uint32, buffer *T) error {
	var pinner runtime.Pinner
	pinner.Pin(buffer)
	defer pinner.Unpin()
	address := uint64(uintptr(unsafe.Pointer(buffer)))
	return d.send(c, controlCommand{device: device, length: uint16(unsafe.Sizeof(*buffer)), address: address}, forever)
}

func (d driver) send(c command, argument controlCommand, timeout time.Duration) error {
	channel, err := d.open()
	if err != nil {
		return err
	}
	defer channel.close()
	return channel.send(c, argument, timeout)
}

// channel is the open control device and the ring that one control command is sent on.
type channel struct {
	driver  driver
	control int
	ring    *uring.Ring
}

func (d driver) open() (*channel, error) {
	control, err := unix.Open(controlPath, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", controlPath, err)
	}
	ring, err := uring.New(1, uring.LockedThread)
	if err != nil {
		_ = unix.Close(control)
		return nil, err
	}
	return &channel{d, control, ring}, nil
}

func (ch *channel) close() {
	ch.ring.Close()
	_ = unix.Close(ch.control)
}

func (ch *channel) send(c command, argument controlCommand, timeout time.Duration) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	argument.queue = noQueue
	*uring.Command[controlCommand](ch.ring, ch.control, ch.driver.encode(c), 0) = argument
	for start := time.Now(); time.Since(start) < timeout; {
		if err := ch.ring.Enter(timeout - time.Since(start)); err != nil {
			return err
		}
		if done, ok := ch.ring.Pop(); ok && done.Result < 0 {
			return unix.Errno(-done.Result)
		} else if ok {
			return nil
		}
	}
	return os.ErrDeadlineExceeded
}
