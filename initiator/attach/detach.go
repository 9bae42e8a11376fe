package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/goiser/goiser/initiator/blockdev"
)

// detachTimeout is longer than a healthy server takes, even with its target gone.
const detachTimeout = 15 * time.Second

// IsVacant reports whether path is that of a loop or ublk device which nobody has now, as after a detach.
func IsVacant(path string) bool {
	size, _ := os.ReadFile("/sys/block/" + filepath.Base(path) + "/size")
	return regexp.MustCompile(`^/dev/(loop|ublkb)\d+$`).MatchString(path) && strings.Trim(string(size), "0\n") == ""
}

// Detach removes the device, whether its server lives or not. It is no error if there is none. Without
// force it refuses a device that is in use. With force, what cannot be written in a few seconds is lost.
// The warning says if the device has gone without its disk being flushed.
func (a *Attachment) Detach(ctx context.Context, force bool) (warning string, err error) {
	for start := time.Now(); time.Since(start) < 2*detachTimeout; time.Sleep(10 * time.Millisecond) {
		if locked, err := a.tryLock(); err != nil {
			return "", err
		} else if locked {
			defer a.lock.Close()
			return "", a.removeOrphan(force)
		}
		reply, err := a.ask(ctx, query{Detach: true, Force: force}, detachTimeout)
		switch {
		case errors.Is(err, errNoServer): // The server is starting or ending, so try again.
		case err != nil && force && ctx.Err() == nil:
			if err := a.kill(); err != nil && !errors.Is(err, errNoServer) {
				return "", fmt.Errorf("%s: %w", a.name, err)
			}
		case err != nil:
			return "", fmt.Errorf("%s: %w", a.name, err)
		case reply.Error != "":
			return "", errors.New(reply.Error)
		default:
			return reply.Message, nil
		}
	}
	return "", fmt.Errorf("%s: a process holds %s and does not answer", a.name, a.dir)
}

// Forget removes the record and the log of an attachment that has been detached. A later one has
// another ISID, so it is not the holder of this one's registrations.
func (a *Attachment) Forget(ctx context.Context) error {
	// The server answers a detach just before it ends.
	for start := time.Now(); time.Since(start) < detachTimeout && ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
		if locked, err := a.tryLock(); err != nil {
			return err
		} else if locked {
			defer a.lock.Close()
			if path, _, err := blockdev.Find(a.record.Label); path != "" || err != nil {
				return cmp.Or(err, fmt.Errorf("%s still has the device %s; detach it first", a.name, path))
			}
			return a.remove()
		}
	}
	return cmp.Or(ctx.Err(), fmt.Errorf("a process still serves %s; detach it first", a.name))
}

func (a *Attachment) removeOrphan(force bool) error {
	path, _, err := blockdev.Find(a.record.Label)
	if path == "" {
		// The orphan may have been removed by other means.
		if target, _ := os.Readlink(a.link()); IsVacant("/dev/" + filepath.Base(target)) {
			a.removeLink(target)
		}
		return err
	}
	if err := blockdev.Remove(a.record.Label, force); err != nil {
		return err
	}
	a.removeLink(path)
	return nil
}
