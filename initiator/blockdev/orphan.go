package blockdev

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator/blockdev/internal/block"
	"github.com/goiser/goiser/initiator/blockdev/internal/loop"
	"github.com/goiser/goiser/initiator/blockdev/internal/ublk"
)

// Find asks the kernel for the device with the given label, served or not. The path is empty if
// there is none.
func Find(label string) (path string, frontend Frontend, err error) {
	if path := loop.Find(label); path != "" {
		return path, Loop, nil
	}
	device, err := findUblk(label)
	if device == nil {
		return "", "", err
	}
	return device.Path(), Ublk, nil
}

// findUblk returns the ublk device with the label, or nil. It returns nil too if a security policy keeps this
// process from the driver: the process cannot have made any ublk device then, and other programs' devices must
// not keep it from using loop.
func findUblk(label string) (*ublk.Device, error) {
	device, err := ublk.Find(label)
	if errors.Is(err, fs.ErrPermission) && privileged() {
		return nil, nil
	}
	return device, err
}

// Remove ends the device with the given label, if there is one. Its server must have died. Without
// force it fails with [ErrInUse] if the device is. With force, I/O on it fails from now on, and a
// loop device keeps its name until its last user has gone.
func Remove(label string, force bool) error {
	guard := whileUnused
	if force {
		guard = func(_ string, stop func() error) error { return stop() }
	}
	if path := loop.Find(label); path != "" {
		if err := guard(path, func() error { return loop.Clear(path, label) }); err != nil {
			return err
		}
		if gone := awaitLoop(label); !gone && !force {
			return stillOpenError(path)
		}
	}
	device, err := findUblk(label)
	if device == nil {
		return err
	}
	if err := guard(device.Path(), device.Stop); err != nil {
		return err
	}
	return device.Remove()
}

// awaitLoop waits a moment for a cleared loop device to go, and reports whether it has.
func awaitLoop(label string) bool {
	return block.RetryBusy(udevTimeout, func() error {
		if loop.Find(label) != "" {
			return unix.EBUSY
		}
		return nil
	}) == nil
}

func stillOpenError(path string) error {
	return fmt.Errorf("%s is %w by a process that cannot be seen from here, and will go when that closes it", path, ErrInUse)
}

// adopt looks for an orphan, which is a device with the label whose server has died. It returns one that can
// be resumed, and removes any other.
func adopt(label string, frontend Frontend) (*ublk.Device, error) {
	orphan, err := findUblk(label)
	if err != nil {
		return nil, err
	}
	if orphan != nil && orphan.Resumable() && cmp.Or(frontend, Ublk) == Ublk {
		return orphan, nil
	}
	if err := Remove(label, false); err != nil {
		return nil, fmt.Errorf("an earlier device has lost its server and cannot be resumed; stop using it, then attach again: %w", err)
	}
	return nil, nil
}
