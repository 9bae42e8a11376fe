package ublk

import (
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator/blockdev/internal/block"
)

// scanTimeout is how long an idle device may go without a sign of its partition scan. A kernel that
// knows no kind of partition table never gives one.
const scanTimeout = 2 * time.Second

// awaitPartitions returns when the kernel has read a new device's partition table, or done is closed.
// Older kernels read it before the device's start returns, and newer ones afterwards, on a worker.
//
// The scan holds a lock that opening the device needs, so opening it waits for the scan to end. That
// comes last, because a server that is killed in that wait leaves nobody to answer the scan's reads.
func awaitPartitions(path, sysDir string, timeout time.Duration, done <-chan struct{}) {
	ticker := time.NewTicker(time.Millisecond)
	defer ticker.Stop()
	for start := time.Now(); !scanHasRead(sysDir); {
		if idle := strings.Trim(block.Attribute(sysDir, "inflight"), " 0") == ""; idle && time.Since(start) > timeout {
			return
		}
		select {
		case <-done:
			return
		case <-ticker.C:
		}
	}
	if fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0); err == nil {
		_ = unix.Close(fd)
	}
}

// scanHasRead reports whether the scan has begun, and the disk has answered a read. The attribute
// partscan is 0 until the worker begins, and kernels that have no such worker may lack it.
func scanHasRead(sysDir string) bool {
	reads, _, _ := strings.Cut(block.Attribute(sysDir, "stat"), " ")
	return block.Attribute(sysDir, "partscan") != "0" && reads != "0"
}
