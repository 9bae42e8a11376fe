//go:build rdma && cgo

package ibv

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/verbs"
)

const lockRemedy = "raise it with `ulimit -l`, or LimitMEMLOCK= in a systemd unit"

// pinError explains the failure of a step that pins size bytes.
func pinError(step string, size int, err error) error {
	limit := arena.LockLimit()
	refused := errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM) && limit == 0
	if !refused || limit == arena.Unlimited {
		return fmt.Errorf("%s: %w", step, err)
	}
	return fmt.Errorf("%s: %w: %d KiB more would pass the limit of %d KiB; %s",
		step, verbs.ErrLockedMemory, (size+1023)>>10, limit>>10, lockRemedy)
}
