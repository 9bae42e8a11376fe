package filesystem

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Mounted describes what is mounted at a path.
type Mounted struct {
	Kind     Kind
	ReadOnly bool
}

// At returns what is mounted at a path, or nil. It does not touch the mount, which may not answer.
func At(path string) (*Mounted, error) {
	path = filepath.Clean(path)
	parent, err := filepath.EvalSymlinks(filepath.Dir(path))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter(filepath.Join(parent, filepath.Base(path))))
	if err != nil || len(mounts) == 0 {
		return nil, err
	}
	return &Mounted{Kind: Kind(mounts[0].FSType), ReadOnly: slices.Contains(strings.Split(mounts[0].Options, ","), "ro")}, nil
}

// Bind shows a folder or a device at a second path too. It makes the mount read-only before it
// attaches it, because a later change would not reach the kubelet's mount namespace.
func Bind(source, path string, readOnly bool) error {
	tree, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return fmt.Errorf("open the mount at %s: %w", source, err)
	}
	defer unix.Close(tree)
	if readOnly {
		if err := unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}); err != nil {
			return fmt.Errorf("make a read-only mount, which takes Linux 5.12: %w", err)
		}
	}
	if err := unix.MoveMount(tree, "", unix.AT_FDCWD, path, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return fmt.Errorf("mount %s at %s: %w", source, path, err)
	}
	return nil
}

// Unmount removes all that is mounted at a path.
func Unmount(path string) error {
	for {
		if mounted, err := At(path); mounted == nil {
			return err
		}
		if _, err := run("umount", "--no-mtab", "--no-canonicalize", "--", path); err != nil {
			return err
		}
	}
}
