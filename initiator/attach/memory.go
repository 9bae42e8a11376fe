package attach

import (
	"fmt"
	"os"
	"runtime"
	"syscall"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/arena"
)

func isFlusher() bool {
	set, _ := unix.PrctlRetInt(unix.PR_GET_IO_FLUSHER, 0, 0, 0, 0)
	return set == 1
}

// becomeFlusher locks the goroutine to its thread, and sets PR_SET_IO_FLUSHER there. A program that the thread
// starts inherits the flag. Its allocations then never wait for write-back, which may itself be waiting for
// that program.
func becomeFlusher() (marked bool) {
	runtime.LockOSThread()
	return unix.Prctl(unix.PR_SET_IO_FLUSHER, 1, 0, 0, 0) == nil
}

// RestartAsFlusher executes this program again with PR_SET_IO_FLUSHER set, so that it never waits for the
// write-back that it must serve. The flag belongs to a thread, so only a new program has it on all of its
// threads. RestartAsFlusher returns nil if the process has the flag already, or lacks the privilege for it.
func RestartAsFlusher() error {
	if isFlusher() {
		return nil
	}
	if !becomeFlusher() {
		runtime.UnlockOSThread()
		return nil
	}
	program, err := os.Executable()
	if err == nil {
		err = syscall.Exec(program, os.Args, os.Environ())
	}
	return fmt.Errorf("restart with protection from memory reclaim: %w", err)
}

// guardMemory keeps the server running when memory is short, which is when it is needed most.
func guardMemory(logger *zap.Logger) {
	if !isFlusher() {
		logger.Warn("without CAP_SYS_RESOURCE, heavy buffered writes may stall the device when memory runs out")
	}
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("-1000"), 0) // It takes the same capability.
	// Under a limit, locking all future memory would make allocations fail.
	if arena.LockLimit() != arena.Unlimited {
		logger.Warn("without CAP_IPC_LOCK or unlimited locked memory, the server can be paged out; keep swap off the device")
	} else if err := unix.Mlockall(unix.MCL_CURRENT | unix.MCL_FUTURE | unix.MCL_ONFAULT); err != nil {
		logger.Warn("the server can be paged out; keep swap off the device", zap.Error(err))
	}
}
