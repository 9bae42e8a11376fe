package ublk

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// hostPIDNamespace is the inode of the first PID namespace, which the kernel calls PROC_PID_INIT_INO.
const hostPIDNamespace = 0xEFFFFFFC

func inPIDNamespace() bool {
	var stat unix.Stat_t
	return unix.Stat("/proc/self/ns/pid", &stat) == nil && stat.Ino != hostPIDNamespace
}

// explainStart adds the likely cause to the driver's refusal to start or resume a device. From about
// Linux 6.16 it compares the PID that the server gives with the server's PID on the host.
func explainStart(err error, inPIDNamespace bool) error {
	if errors.Is(err, unix.EINVAL) && inPIDNamespace {
		return fmt.Errorf("%w: this process is in a PID namespace, where ublk does not work from about Linux 6.16; "+
			"run it in the host's (hostPID: true, or --pid=host), or use the loop front end", err)
	}
	return err
}
