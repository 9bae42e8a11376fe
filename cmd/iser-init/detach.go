package main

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

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/initiator/blockdev"
	"github.com/goiser/goiser/internal/cli"
)

// detachPatience is longer than a healthy server takes, even with its target gone.
const detachPatience = 15 * time.Second

func detachCommand() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:   "detach DEVICE",
		Short: "Remove an attached disk's block device",
		Long: `Remove an attached disk's block device, or the orphan that a dead server has left.

DEVICE is the device, its link or the attachment's name. One that is detached already is no error.`,
		Args: cli.Args("DEVICE"),
		RunE: func(cmd *cobra.Command, args []string) error {
			a, err := findAttachment(args[0])
			if err != nil && isVacant(args[0]) {
				return nil
			} else if err != nil {
				return err
			}
			warning, err := a.detach(cmd.Context(), force)
			if warning != "" {
				fmt.Fprintln(cmd.ErrOrStderr(), "detached, but", cli.Printable(warning))
			}
			if err != nil && !force && cmd.Context().Err() == nil {
				return fmt.Errorf("%w; see to that, or use --force", err)
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&force, "force", false, "detach even if it is in use or its target is gone; what cannot be written in a few seconds is lost")
	return cmd
}

// findAttachment takes a device, any link to it, or a name.
func findAttachment(what string) (*attachment, error) {
	if strings.Contains(what, "://") || strings.Contains(what, "%") { // Quoting it could show a secret.
		return nil, cli.Usagef("that is not the name of a device; iser-init list shows them")
	}
	all, unreadable := loadAttachments()
	for _, a := range all {
		if what == a.name || filepath.Clean(what) == a.link() {
			return a, nil
		}
	}
	resolved, _ := filepath.EvalSymlinks(what)
	resolved, _ = filepath.Abs(cmp.Or(resolved, what))
	for _, a := range all {
		if path, _, err := blockdev.Find(a.Label); err != nil || path == resolved {
			return a, err
		}
	}
	if os.Geteuid() != 0 {
		return nil, fmt.Errorf("%q is not among this user's attachments; run as root", what)
	}
	return nil, cmp.Or(unreadable, fmt.Errorf("%q is not a disk that iser-init has attached; see iser-init list", what))
}

// isVacant reports whether path could have been one of our devices, and now is nobody's.
func isVacant(path string) bool {
	size, _ := os.ReadFile("/sys/block/" + filepath.Base(path) + "/size")
	return regexp.MustCompile(`^/dev/(loop|ublkb)\d+$`).MatchString(path) && strings.Trim(string(size), "0\n") == ""
}

// detach asks the server or, if there is none, removes what it has left.
func (a *attachment) detach(ctx context.Context, force bool) (warning string, err error) {
	for start := time.Now(); time.Since(start) < 2*detachPatience; time.Sleep(10 * time.Millisecond) {
		if locked, err := a.tryLock(); err != nil {
			return "", err
		} else if locked {
			defer a.lock.Close()
			return "", a.removeOrphan(force)
		}
		reply, err := a.ask(ctx, attachRequest{Detach: true, Force: force}, detachPatience)
		switch {
		case errors.Is(err, errNoServer): // It is starting or ending.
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

func (a *attachment) removeOrphan(force bool) error {
	path, _, err := blockdev.Find(a.Label)
	if path == "" {
		// The orphan may have been removed by other means.
		if target, _ := os.Readlink(a.link()); isVacant("/dev/" + filepath.Base(target)) {
			a.removeLink(target)
		}
		return err
	}
	if err := blockdev.Remove(a.Label, force); err != nil {
		return err
	}
	a.removeLink(path)
	return nil
}
