package config

import (
	"fmt"
	"strings"

	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend/rbd"
)

// Kind is a kind of storage. All but File are named by a prefix, as in memory:1G.
type Kind string

// The kinds of storage.
const (
	File   Kind = "file"
	Memory Kind = "memory"
	Null   Kind = "null"
	RBD    Kind = "rbd"
	Gotgt  Kind = "gotgt"
)

// Store is the storage behind a disk.
type Store struct {
	// Name is the name of the disks that use this store.
	Name string
	// Key is where the first of those disks was configured.
	Key Key
	// Disk is the first of those disks.
	Disk target.Disk
	// Unresolved says that the links in its path could not be read. Name may then be wrong, so the
	// store must not be opened.
	Unresolved bool
	Source
	Settings
}

// Settings are the part of a [Store] that a reload may change.
type Settings struct {
	// Size is the size that the store should have, or 0 for whatever it has.
	Size                          int64
	Create, AllowShrink, ReadOnly bool
	// Raw serves a new disk's file even if it looks like an image of another format.
	Raw bool
}

// Source is the part of a [Store] that cannot change while it is open.
type Source struct {
	Kind Kind
	// Path is that of a file, a pool/image, or whatever a gotgt store takes.
	Path       string
	GotgtStore string
	Direct     bool
	Ceph       rbd.Options
}

// Errorf returns an [Error] about one of the disk's keys.
func (s Store) Errorf(key, format string, args ...any) error {
	return s.Key.with(key).Errorf(format, args...)
}

// IsDevice reports whether the path is where devices are, whether or not there is one.
func (s Store) IsDevice() bool { return s.Kind == File && inDev(s.Path) }

// HasPath reports whether Path names a file or a device of this machine.
func (s Store) HasPath() bool { return s.Kind == File || s.GotgtStore == "file" }

// KeepsName reports whether the configuration would still give the store its name. A link that has
// appeared in its path since then gives it another, and with that another stored identity.
func (s Store) KeepsName(readlink Readlink) bool {
	if !s.HasPath() {
		return true
	}
	name, _ := stableName(s.Path, readlink)
	return name == s.Path
}

// Missing returns the warning for a file that does not exist and is not to be created.
func (s Store) Missing() error {
	if s.IsDevice() || s.Kind != File {
		return fmt.Errorf("%q does not exist, so its LUN is not ready; supply it", s.Path)
	}
	return fmt.Errorf("%q does not exist, so its LUN is not ready; supply it, or give size and create = true", s.Path)
}

// SplitPath returns the kind of storage that a disk's path names, and the rest of the path.
func SplitPath(path string) (Kind, string) {
	prefix, rest, found := strings.Cut(path, ":")
	switch kind := Kind(strings.ToLower(strings.TrimSpace(prefix))); kind {
	case Memory, Null, RBD, Gotgt:
		if found {
			return kind, strings.TrimSpace(rest)
		}
	}
	return File, strings.TrimSpace(path)
}
