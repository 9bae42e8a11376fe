package pool

import (
	"errors"
	"fmt"
	"io/fs"
	"syscall"

	"github.com/goiser/goiser/internal/storagefile"
	"github.com/goiser/goiser/target/backend"
)

// explain says what could not be done to an image, and what to do about it. It accepts nil.
func explain(action, name string, err error) error {
	if err == nil {
		return nil
	}
	err = storagefile.WithoutPath(err)
	if errors.Is(err, syscall.EDQUOT) {
		err = fmt.Errorf("%w (%w)", syscall.ENOSPC, err)
	}
	return fmt.Errorf("cannot %s %q: %w%s", action, name, err, remedy(err))
}

func remedy(err error) string {
	switch {
	case errors.Is(err, syscall.ENOSPC):
		return "; the pool is full, so delete disks or snapshots, or give it more room"
	case errors.Is(err, syscall.EFBIG):
		return "; give a size that the pool can hold"
	case errors.Is(err, fs.ErrExist):
		return "; choose another name, or move away what has this one"
	case errors.Is(err, fs.ErrNotExist):
		return "; check that the pool's storage is in place, and that nobody has moved the image"
	case errors.Is(err, fs.ErrPermission), errors.Is(err, syscall.EROFS):
		return "; let the server's user write to the pool"
	case errors.Is(err, backend.ErrInUse):
		return "; stop the virtual machine, tool or other server that has it open"
	}
	return ""
}
