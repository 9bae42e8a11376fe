package target

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/iscsi"
)

// Reload applies all of a new configuration or none of it, and returns a line for each change.
//
// A disk whose entry is unchanged carries on, at the size that its backend has now. Sessions that
// are no longer allowed end, and the others carry on. When Reload returns, the caller may close the
// backends that config no longer has.
func (s *Server) Reload(config Config) (changes []string, err error) {
	if err := config.Check(); err != nil {
		return nil, err
	}
	s.changing.Lock()
	defer s.changing.Unlock()
	old := s.catalog.Load()
	switch {
	case s.draining.Load():
		return nil, errStopped
	case config.StateDir != old.config.StateDir:
		return nil, at(errors.New("a reload cannot change the state directory; restart the server"), "StateDir")
	case config.HugePages != old.config.HugePages:
		return nil, at(errors.New("a reload cannot turn huge pages on or off; restart the server"), "HugePages")
	case config.polling() != s.polling:
		return nil, at(errors.New("a reload cannot change the way of polling; restart the server"), "Polling")
	}
	next := &catalog{
		config: config, byName: map[string]*servedTarget{}, disks: map[string]*disk{},
		discovery: []*grant{{Rule: Rule{CHAP: config.DiscoveryCHAP, MutualCHAP: config.DiscoveryMutualCHAP}}},
	}
	sizes := map[*disk]int64{}
	if err = s.openTargets(next, old, sizes); err == nil {
		err = s.openPortals(next, old)
	}
	if err != nil {
		s.closeDisks(next, old)
		return nil, err
	}

	changes = describeChanges(old, next, sizes)
	s.mu.Lock()
	s.catalog.Store(next)
	s.mu.Unlock()
	s.wakeAll()
	for d, size := range sizes {
		d.Resize(size)
	}
	for _, l := range next.listeners() {
		s.startAccepting(l)
	}
	closeListeners(old, next)
	s.closeDisks(old, next)
	return changes, nil
}

// openTargets fills in the targets and disks of next, and the new sizes of the disks that it keeps.
func (s *Server) openTargets(next, old *catalog, sizes map[*disk]int64) error {
	for i, config := range next.config.Targets {
		disks := map[uint16]*disk{}
		for j, entry := range config.Disks {
			entry = entry.withDefaults(config.Name)
			if next.disks[entry.Name] == nil {
				d, err := s.keepOrOpen(entry, old.disks[entry.Name], sizes)
				if err != nil {
					return at(fmt.Errorf("disk %q: %w", entry.Name, err), "Targets", i, "Disks", j)
				}
				next.disks[entry.Name] = d
			}
			disks[entry.LUN] = next.disks[entry.Name]
		}
		t, name := newServedTarget(config, disks), iscsi.FoldName(config.Name)
		next.targets, next.byName[name] = append(next.targets, t), t
		if old.byName[name] == nil && !iscsi.IsStandardName(name) {
			s.log.Warn("some initiators may refuse this target's name; the standard form is iqn.2026-01.com.example:disk", zap.String("target", t.Name))
		}
	}
	return nil
}

func (s *Server) keepOrOpen(entry Disk, old *disk, sizes map[*disk]int64) (*disk, error) {
	if old == nil {
		return s.openDisk(entry, nil)
	}
	size := old.Size()
	if entry.Backend != nil {
		size = entry.Backend.Size()
	}
	switch {
	case size < old.Size() && !entry.AllowShrink:
		return nil, fmt.Errorf("it would shrink from %d to %d bytes; restore its size, or allow shrinking", old.Size(), size)
	case !old.config.sameAs(entry):
		return s.openDisk(entry, old.Disk)
	case entry.Backend != nil && size < int64(entry.BlockSize):
		return nil, fmt.Errorf("its %d bytes are less than one block; make it larger, or remove it", size)
	}
	if size -= size % int64(entry.BlockSize); size != old.Size() {
		sizes[old] = size
	}
	return old, nil
}

// closeDisks closes the disks of one catalog that another lacks.
func (s *Server) closeDisks(of, except *catalog) {
	for name, d := range of.disks {
		if except.disks[name] == d {
			continue
		}
		if err := d.Close(); err != nil {
			s.log.Error("a dropped disk did not close cleanly", zap.String("disk", name), zap.Error(err))
		}
	}
}

type changeLog []string

func (c *changeLog) note(changed bool, format string, args ...any) {
	if changed {
		*c = append(*c, fmt.Sprintf(format, args...))
	}
}

func describeChanges(old, next *catalog, sizes map[*disk]int64) (c changeLog) {
	for _, p := range old.portals {
		c.note(next.portalAt(p.addr) == nil, "removed portal %v", p.addr)
	}
	for _, p := range next.portals {
		was := old.portalAt(p.addr)
		c.note(was == nil, "added portal %v", p.addr)
		c.note(was != nil && (was.Advertise != p.Advertise || !slices.Equal(was.transports, p.transports)), "changed portal %v", p.addr)
	}
	c.note(!reflect.DeepEqual(old.discovery, next.discovery) && old.discovery != nil, "changed the credentials for discovery")
	c.note(!slices.Equal(old.config.CPUs, next.config.CPUs), "changed the CPUs for new connections")
	for _, t := range old.targets {
		c.note(next.byName[iscsi.FoldName(t.Name)] == nil, "removed target %s", t.Name)
	}
	for _, t := range next.targets {
		was := old.byName[iscsi.FoldName(t.Name)]
		if c.note(was == nil, "added target %s", t.Name); was == nil {
			was = &servedTarget{Target: t.Target}
		}
		c.note(len(was.Access)+len(t.Access) > 0 && !reflect.DeepEqual(was.Access, t.Access), "changed access to %s", t.Name)
		c.note(was.Redirect != t.Redirect, "changed the redirect of %s", t.Name)
		c.noteDisks(was, t, sizes)
	}
	return c
}

func (c *changeLog) noteDisks(was, t *servedTarget, sizes map[*disk]int64) {
	for _, number := range slices.Sorted(maps.Keys(was.disks)) {
		c.note(t.disks[number] == nil, "removed LUN %d of %s", number, t.Name)
	}
	for _, number := range slices.Sorted(maps.Keys(t.disks)) {
		d, before := t.disks[number], was.disks[number]
		c.note(before == nil, "added LUN %d of %s: %q", number, t.Name, d.config.Name)
		c.note(before != nil && before != d, "changed LUN %d of %s: %q", number, t.Name, d.config.Name)
		c.note(sizes[d] != 0, "resized LUN %d of %s from %d to %d bytes", number, t.Name, d.Size(), sizes[d])
	}
}
