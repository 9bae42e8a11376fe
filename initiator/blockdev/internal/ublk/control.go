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

// forever is the patience of a command that ends when the disk's own timeouts say so.
const forever = 100 * 365 * 24 * time.Hour

// driver sends control commands. Each gets a ring of its own, so one that blocks delays no other.
type driver struct {
	legacy bool
}

func findDriver() (driver, error) {
	var d driver
	err := exchange(d, cmdGetFeatures, anyDevice, new(uint64))
	// The driver's own answer is a bare number; anything else failed on the way to it.
	if _, answered := err.(unix.Errno); answered { //nolint:errorlint // See above.
		return driver{legacy: true}, nil
	}
	if errors.Is(err, fs.ErrNotExist) {
		return d, errors.New("there is no " + controlPath + " (run modprobe ublk_drv, on Linux 6.0 or later)")
	}
	return d, err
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

func (d driver) send(c command, argument controlCommand, patience time.Duration) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	control, err := unix.Open(controlPath, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open %s: %w", controlPath, err)
	}
	defer unix.Close(control)
	r, err := uring.New(1, uring.LockedThread)
	if err != nil {
		return err
	}
	defer r.Close()

	argument.queue = noQueue
	*uring.Command[controlCommand](r, control, d.encode(c), 0) = argument
	for start := time.Now(); time.Since(start) < patience; {
		if err := r.Enter(patience - time.Since(start)); err != nil {
			return err
		}
		if done, ok := r.Pop(); ok && done.Result < 0 {
			return unix.Errno(-done.Result)
		} else if ok {
			return nil
		}
	}
	return os.ErrDeadlineExceeded
}
