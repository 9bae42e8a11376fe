package config

import (
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/imagefile"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend/rbd"
)

func (p *planner) disk(key Key, targetName string, disk Disk) target.Disk {
	planned := target.Disk{ReadOnly: disk.ReadOnly, AllowShrink: disk.AllowShrink, Serial: disk.Serial}
	var err error
	if disk.LUN == nil {
		p.fail(key.with("lun"), "is missing; give each disk its number, from 0")
	} else if planned.LUN, err = parseLUN(strconv.Itoa(*disk.LUN)); err != nil {
		p.fail(key.with("lun"), "%w", err)
	}
	planned.Limit = p.limit(key, disk.Limit)
	planned.BlockSize = int(min(p.size(key.with("block_size"), disk.BlockSize), 1<<30))
	planned.PhysicalBlockSize = int(min(p.size(key.with("physical_block_size"), disk.PhysicalBlockSize), 1<<30))
	if disk.NAA != "" {
		digits := strings.NewReplacer("naa.", "", "0x", "", ":", "", "-", "", " ", "").Replace(strings.ToLower(disk.NAA))
		if planned.NAA, err = hex.DecodeString(digits); err != nil || digits == "" {
			p.fail(key.with("naa"), "%q is not an NAA; give 16 or 32 hex digits", disk.NAA)
		}
	}

	store := p.store(key, disk)
	switch store.Kind {
	case File:
		planned.Name = store.Path
	case Memory, Null:
		planned.Name = fmt.Sprintf("%s:%s/%d", store.Kind, targetName, planned.LUN)
	case RBD:
		planned.Name = "rbd:" + store.Path
	case Gotgt:
		planned.Name = "gotgt:" + store.GotgtStore + ":" + store.Path
	}
	if block := int64(max(planned.BlockSize, 512)); store.Size != 0 && store.Size < block {
		p.fail(key.with("size"), "%d bytes are less than one block; add a unit, as in %[1]dG", store.Size)
	}
	store.Name, store.Disk = planned.Name, planned
	if other, twice := p.stores[store.Name]; !twice {
		p.stores[store.Name], p.Stores = store, append(p.Stores, store)
	} else if store.Path != "" && (other.Source != store.Source || other.Settings != store.Settings) {
		p.fail(key.with("path"), "the disk %q is listed twice with different settings; make them agree", store.Name)
	}
	return planned
}

func (p *planner) store(key Key, disk Disk) Store {
	store := Store{Key: key, Settings: Settings{Create: disk.Create, AllowShrink: disk.AllowShrink, ReadOnly: disk.ReadOnly}}
	store.Size, store.Direct = p.size(key.with("size"), disk.Size), disk.Direct
	store.Ceph = p.ceph(key, disk.CephConfig, disk.CephUser, disk.CephKeyring)
	switch imagefile.Format(strings.ToLower(strings.TrimSpace(disk.Format))) {
	case "":
	case imagefile.Raw:
		store.Raw = true
	default:
		p.fail(key.with("format"), "%q cannot be served, only \"raw\"; convert the image with qemu-img convert -O raw", disk.Format)
	}
	kind, rest := SplitPath(disk.Path)
	pathKey := key.with("path")
	store.Kind = kind
	switch {
	case rest == "":
		p.fail(pathKey, "names no disk; give a file, a block device, memory:SIZE, null:SIZE, rbd:POOL/IMAGE or gotgt:STORE:PATH")
	case kind != File && (store.Size != 0 || store.Create || store.Direct):
		p.fail(pathKey, "size, create and direct are for files; remove them from %q", disk.Path)
	case kind != RBD && disk.CephConfig+disk.CephUser+disk.CephKeyring != "":
		p.fail(pathKey, "the Ceph settings are for rbd:POOL/IMAGE; remove them from %q", disk.Path)
	case store.Create && store.Size == 0:
		p.fail(key.with("create"), "needs a size; give one")
	case kind == File:
		store.Path, store.Unresolved = stableName(p.path(pathKey, rest), p.readlink)
		// Never create a file in place of a missing device. /dev is in memory, so the data would be lost at the
		// next boot.
		store.Create = store.Create && !inDev(store.Path)
	case kind == Memory, kind == Null:
		store.Size = p.size(pathKey, rest)
	case kind == RBD:
		store.Path = rest
		if !strings.Contains(strings.Trim(rest, "/"), "/") {
			p.fail(pathKey, "%q lacks a pool or an image; write rbd:POOL/IMAGE", disk.Path)
		}
	case kind == Gotgt:
		store.GotgtStore, store.Path, _ = strings.Cut(rest, ":")
		if store.GotgtStore == "" || store.Path == "" {
			p.fail(pathKey, "%q lacks a store or a path; write gotgt:STORE:PATH", disk.Path)
		} else if store.GotgtStore == "file" {
			store.Path, store.Unresolved = stableName(p.path(pathKey, store.Path), p.readlink)
		}
	}
	return store
}

func (p *planner) ceph(key Key, configFile, user, keyring string) rbd.Options {
	return rbd.Options{
		ConfigFile: p.path(key.with("ceph_config"), configFile),
		User:       strings.TrimSpace(user),
		Keyring:    p.path(key.with("ceph_keyring"), keyring),
	}
}

func (p *planner) size(key Key, text string) int64 {
	if text == "" {
		return 0
	}
	size, err := cli.ParseSize(text)
	if err != nil {
		p.fail(key, "%q: %w", text, err)
	} else if size == 0 {
		p.fail(key, "a size of zero holds nothing; give a larger one")
	}
	return int64(size)
}

// inDev reports whether an absolute path is one of those that name devices.
func inDev(path string) bool {
	return strings.HasPrefix(path, "/dev/") && !strings.HasPrefix(path, "/dev/shm/")
}
