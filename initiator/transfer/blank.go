package transfer

import (
	"cmp"
	"context"
	"errors"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/arena"
)

// IsBlank reports whether every byte of a remote disk is zero. It stops at the first data that it finds,
// and does not read the holes of a disk that promises zeros in them.
func IsBlank(ctx context.Context, url string, options initiator.Options) (bool, error) {
	options.Depth = cmp.Or(options.Depth, defaultDepth)
	slots, err := ringSlots(options.Depth, arena.LockLimit(), Disk(url))
	if err != nil {
		return false, err
	}
	disk, err := openRemote(ctx, url, slots, options)
	if err != nil {
		return false, err
	}
	// Verifying against an empty list of checksums succeeds only if every byte is zero.
	c := &copier{to: side{remote: disk}, slots: slots, length: disk.size}
	defer c.close()
	err = c.verify(ctx, newChecksums())
	if errors.Is(err, ErrMismatch) {
		return false, nil
	}
	return err == nil, err
}
