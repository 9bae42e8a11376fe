package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/bytesize"
	"github.com/goiser/goiser/internal/iscsi"
)

const (
	// defaultDepth is the initiator's.
	defaultDepth = 32
	// spareSlots lets a local end work on some chunks while a disk has its whole depth in flight.
	spareSlots = 4
	minSlots   = 2
)

// open opens both ends, and refuses whatever can be known to fail before anything is written.
func (c *copier) open(ctx context.Context, from, to End) (err error) {
	if err := c.checkOptions(from, to); err != nil {
		return err
	}
	c.log = cmp.Or(c.Initiator.Logger, zap.NewNop())
	c.Initiator.Depth = cmp.Or(c.Initiator.Depth, defaultDepth)
	if c.slots, err = ringSlots(c.Initiator.Depth, arena.LockLimit(), from, to); err != nil {
		return err
	}

	if from.url != "" {
		reading := c.Initiator
		if to.url != "" {
			// With one ISID the two sessions could evict each other. The writer has more use for it.
			reading.ISID = [6]byte{}
		}
		c.from.remote, err = openRemote(ctx, from.url, c.slots, reading)
	} else {
		c.from.local = newLocal(from, c.log)
		err = c.from.local.openSource()
	}
	if err != nil {
		return err
	}
	if err := c.measureSource(); err != nil {
		return err
	}
	if to.url != "" {
		c.to.remote, err = openRemote(ctx, to.url, c.slots, c.Initiator)
	} else {
		c.to.local = newLocal(to, c.log)
		err = c.to.local.openDestination()
	}
	if err != nil {
		return err
	}
	if err := c.checkDestination(); err != nil || c.from.local == nil {
		return err
	}
	return c.from.local.lockSource(c.to.local)
}

func (c *copier) checkOptions(from, to End) error {
	switch {
	case from == End{} || to == End{}:
		return errors.New("the source or the destination is empty; name a URL, a path or an open file")
	case c.Offset < 0:
		return &OptionError{"Offset", "is negative; count from the start of the disk"}
	case c.Length != nil && *c.Length < 0:
		return &OptionError{"Length", "is negative; leave it out to copy to the end of the source"}
	case c.Offset != 0 && from.url == "" && to.url == "":
		return &OptionError{"Offset", "is a place on a remote disk, and neither side is a URL"}
	}
	return nil
}

// ringSlots returns how many chunks keep every disk at its depth. An RDMA device pins their memory,
// so there they must also fit in the bytes that the process may lock.
func ringSlots(depth, lockable int, ends ...End) (int, error) {
	slots, pinned := spareSlots, 0
	for _, e := range ends {
		if e.url == "" {
			continue
		}
		url, err := initiator.ParseURL(e.url)
		if err != nil {
			return 0, err
		}
		slots += min(max(depth, 0), iscsi.MaxCommands) // The initiator refuses any other depth.
		if url.Transport == initiator.ISER {
			pinned++
		}
	}
	if pinned > 0 {
		// A quarter is left to the sessions, and per-command registration pins one ring's worth again.
		slots = min(slots, max(lockable/4*3/(pinned+1)/cellSize, minSlots))
	}
	return slots, nil
}

func (c *copier) measureSource() error {
	size, err := c.room(c.from)
	switch {
	case err != nil:
		return err
	case c.Length == nil:
		c.length = size
	case size != unknownSize && *c.Length > size:
		return &OptionError{"Length", fmt.Sprintf("is %s, but %s has only %s to copy; shorten it",
			bytesize.Exact(*c.Length), c.from.name(), bytesize.Exact(size))}
	default:
		c.length = *c.Length
	}
	return nil
}

func (c *copier) checkDestination() error {
	room, err := c.room(c.to)
	switch {
	case err != nil:
		return err
	case c.to.remote != nil && c.to.remote.Info().ReadOnly:
		return fmt.Errorf("cannot write %s: %w; have the target serve it writable", c.to.name(), initiator.ErrReadOnly)
	case room != unknownSize && c.length > room:
		return fmt.Errorf("%w: it has %d bytes, and %s has room for %d", ErrTooLong, c.length, c.to.name(), room)
	case c.Verify && c.to.isStream():
		return &OptionError{"Verify", fmt.Sprintf("cannot read %s back; copy to a file", c.to.name())}
	}
	return nil
}

// room returns a side's size from where the copy starts.
func (c *copier) room(s side) (int64, error) {
	switch {
	case s.local != nil:
		return s.local.size, nil
	case c.Offset > s.remote.size:
		return 0, &OptionError{"Offset", fmt.Sprintf("%s is past the end of %s, which has %s",
			bytesize.Exact(c.Offset), s.name(), bytesize.Exact(s.remote.size))}
	}
	return s.remote.size - c.Offset, nil
}

func (c *copier) close() {
	for _, s := range []side{c.from, c.to} {
		if s.local != nil {
			s.local.close()
		}
		if s.remote != nil {
			_ = s.remote.Close() // The outcome is known by now.
		}
	}
}
