//go:build rdma && cgo

package ibv

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/verbs"
)

const lockRemedy = "raise it with `ulimit -l`, or LimitMEMLOCK= in a systemd unit"

func lockLimit() uint64 {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		return unix.RLIM_INFINITY
	}
	return limit.Cur
}

// lockExempt reports whether the process has CAP_IPC_LOCK in the first user namespace, the only
// one where that lifts the limit.
func lockExempt() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	if err != nil || sets[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0 {
		return false
	}
	users, err := os.ReadFile("/proc/self/uid_map")
	return err != nil || slices.Equal(strings.Fields(string(users)), []string{"0", "0", "4294967295"})
}

// pinError explains the failure of a step that pins size bytes.
func pinError(step string, size int, err error) error {
	limit := lockLimit()
	refused := errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM) && limit == 0
	if !refused || limit == unix.RLIM_INFINITY || lockExempt() {
		return fmt.Errorf("%s: %w", step, err)
	}
	return fmt.Errorf("%s: %w: %d KiB more would pass the limit of %d KiB; %s",
		step, verbs.ErrLockedMemory, (size+1023)>>10, limit>>10, lockRemedy)
}
