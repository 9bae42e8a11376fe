package config

import (
	"cmp"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend/rbd"
)

// DefaultPool is the name of a pool that is given none.
const DefaultPool = "default"

// PoolSuffix ends the name of each file and Ceph image that a pool makes. It keeps them apart from
// whatever else the administrator has there.
const PoolSuffix = ".disk"

// Pool is a place for the disks that the management API creates.
type Pool struct {
	Name string
	// Kind is File for a folder, or RBD.
	Kind Kind
	// Path is a folder's absolute path, with its links unresolved, or Ceph's POOL or POOL/NAMESPACE.
	Path   string
	Direct bool
	Ceph   rbd.Options
}

// poolPlace is where a pool keeps its disks. No two pools may have the same.
type poolPlace struct {
	kind             Kind
	path, cephConfig string
}

var plainName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$`)

// NameRule says how to write a name that [IsName] accepts.
const NameRule = "use 1 to 100 letters, digits, '.', '_' and '-', and start with a letter or a digit"

// IsName reports whether a pool, a token or an object of the API may have a name. Names appear in URLs, logs and
// metrics, and in the names of files, so one has no slash and does not start with a dot.
func IsName(name string) bool { return plainName.MatchString(name) }

func (p *planner) checkName(key Key, name string) {
	if !IsName(name) {
		p.fail(key, "%.120q is not a name; %s", name, NameRule)
	}
}

// pools must run after the targets are planned, because it checks their disks against the pools.
func (p *planner) pools(entries []PoolEntry) {
	names, places := map[string]bool{}, map[poolPlace]string{}
	for i, entry := range entries {
		key := Key{"pool", i}
		pool := p.pool(key, entry)
		place := poolPlace{pool.Kind, pool.Path, pool.Ceph.ConfigFile}
		if pool.Kind == File {
			place.path, _ = stableName(pool.Path, p.readlink)
		}
		if names[pool.Name] {
			p.fail(key.with("name"), "there are two pools named %q; give each its own name", pool.Name)
		} else if other, taken := places[place]; taken {
			p.fail(key.with("path"), "the pools %q and %q are both in %q; give each its own place", other, pool.Name, pool.Path)
		}
		names[pool.Name], places[place] = true, pool.Name
		p.Pools = append(p.Pools, pool)
	}
	for _, store := range p.Stores {
		place := poolPlace{store.Kind, filepath.Dir(store.Path), store.Ceph.ConfigFile}
		if store.HasPath() {
			place.kind = File
		}
		image := store.Path
		if store.Kind == RBD {
			image, _, _ = strings.Cut(image, "@")
		}
		if name, inPool := places[place]; inPool && strings.HasSuffix(image, PoolSuffix) {
			p.fail(store.Key.with("path"), "%q has a name that the pool %q keeps for its own disks; "+
				"serve those with 'iser-target export add', and give others a name that does not end in %s", store.Path, name, PoolSuffix)
		}
	}
}

func (p *planner) pool(key Key, entry PoolEntry) Pool {
	pool := Pool{Name: cmp.Or(strings.TrimSpace(entry.Name), DefaultPool), Direct: entry.Direct}
	pool.Ceph = p.ceph(key, entry.CephConfig, entry.CephUser, entry.CephKeyring)
	p.checkName(key.with("name"), pool.Name)
	pool.Kind, pool.Path = SplitPath(entry.Path)
	pathKey := key.with("path")
	switch {
	case pool.Path == "" || pool.Kind != File && pool.Kind != RBD || strings.Contains(pool.Path, "\x00"):
		p.fail(pathKey, "%q is no place for a pool; give a folder, rbd:POOL or rbd:POOL/NAMESPACE", entry.Path)
	case pool.Kind == File && pool.Ceph != rbd.Options{}:
		p.fail(pathKey, "the Ceph settings are for rbd:POOL; remove them from %q", entry.Path)
	case pool.Kind == File:
		pool.Path = cmp.Or(strings.TrimRight(p.path(pathKey, pool.Path), "/"), "/")
	case pool.Direct:
		p.fail(key.with("direct"), "is for folders; remove it from %q", entry.Path)
	default:
		pool.Path = strings.TrimSuffix(pool.Path, "/")
		if parts := strings.Split(pool.Path, "/"); len(parts) > 2 || slices.Contains(parts, "") || strings.Contains(pool.Path, "@") {
			p.fail(pathKey, "%q is not a Ceph pool; write rbd:POOL or rbd:POOL/NAMESPACE", entry.Path)
		}
	}
	return pool
}

// chooseExportTarget ensures that a server with pools has a target for their disks.
func (p *planner) chooseExportTarget(targets []Target) {
	switch {
	case len(p.Pools) == 0, slices.ContainsFunc(p.Server.Targets, func(t target.Target) bool { return t.Exports }):
	case len(targets) == 1 && targets[0].Exports == nil:
		p.Server.Targets[0].Exports = true
	case len(targets) == 0:
		p.fail(Key{"pool", 0}, "its disks need a target; add a [[target]] with a name")
	default:
		p.fail(Key{"pool", 0}, "no target takes its disks; give one of them exports = true")
	}
}
