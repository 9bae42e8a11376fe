// Package filesystem makes, mounts and grows ext4 and XFS.
//
// Whatever does I/O on a device runs as another program. If the device's server dies meanwhile, only
// that program waits, and the driver can still resume the device. None is ever interrupted: the kubelet
// gives up on a call after two minutes, and the next call finds the work done.
package filesystem

import (
	"bytes"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
)

// Kind is the type of a filesystem, as blkid and mount name it.
type Kind string

// The kinds that can be made.
const (
	Ext4 Kind = "ext4"
	XFS  Kind = "xfs"
)

// Exit statuses that are no failure.
const (
	blkidFoundNothing = 2
	// Below this, e2fsck has mended all that it found.
	e2fsckLeftErrors = 4
)

// LeastSize returns the size of the smallest device that takes the filesystem with a journal.
func (k Kind) LeastSize() int64 {
	if k == XFS {
		return 300 << 20
	}
	return 16 << 20
}

// Probe returns the filesystem, partition table or other signature on a device, or nothing if blkid
// knows of none. Such a device may still have data.
func Probe(device string) (Kind, error) {
	output, err := run("blkid", "--probe", "--output", "value", "--match-tag", "TYPE", "--match-tag", "PTTYPE", device)
	if exitStatus(err) == blkidFoundNothing {
		return "", nil
	}
	return Kind(strings.Join(strings.Fields(output), " and ")), err
}

// Make makes a filesystem, over whatever the device has.
func Make(kind Kind, device string) (err error) {
	if kind == XFS {
		_, err = run("mkfs.xfs", "-q", "-f", "-K", device)
	} else {
		// The usage type (-T) is set because a small volume would get blocks of 1 KiB, and keep them as it grows.
		_, err = run("mkfs.ext4", "-q", "-F", "-T", "default", "-m", "0", "-E", "nodiscard", device)
	}
	return err
}

// Mount mounts a filesystem. It first runs e2fsck on ext4, while XFS replays its log by itself.
func Mount(kind Kind, device, path string, options []string) error {
	if kind == XFS {
		options = slices.Concat(options, []string{"nouuid"}) // A clone has the UUID of its source.
	} else if _, err := run("e2fsck", "-p", device); err != nil && (exitStatus(err) < 0 || exitStatus(err) >= e2fsckLeftErrors) {
		return err
	}
	_, err := run("mount", "--no-mtab", "--types", string(kind), "--options", strings.Join(slices.Concat([]string{"defaults"}, options), ","), "--source", device, "--target", path)
	return err
}

// Grow makes a filesystem that is mounted for writing fill its device.
func Grow(kind Kind, device, path string) (err error) {
	if kind == XFS {
		_, err = run("xfs_growfs", "-d", path)
	} else {
		_, err = run("resize2fs", device)
	}
	return err
}

// run returns a program's output. Its error leaves out the arguments, since mount options may be secret.
func run(program string, args ...string) (string, error) {
	output, err := exec.Command(program, args...).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", program, err, bytes.TrimSpace(output))
	}
	return string(output), nil
}

// exitStatus is negative unless err is that of a program which ended by itself.
func exitStatus(err error) int {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	return -1
}
