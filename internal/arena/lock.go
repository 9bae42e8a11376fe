package arena

import (
	"math"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Unlimited is the LockLimit of a process that has none.
const Unlimited = math.MaxInt

// LockLimit returns how many bytes the process may pin.
func LockLimit() int {
	if lockExempt() {
		return Unlimited
	}
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) // It cannot fail with these arguments.
	return int(min(limit.Cur, Unlimited))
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
