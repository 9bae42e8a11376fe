package target

import (
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/goiser/goiser/internal/iscsi"
)

// changeLog has a line for each difference between two catalogs.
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
		c.note(was != nil && (was.Advertise != p.Advertise || was.rdma != p.rdma || !slices.Equal(was.transports, p.transports)), "changed portal %v", p.addr)
	}
	c.note(!reflect.DeepEqual(old.discovery, next.discovery) && old.discovery != nil, "changed the credentials for discovery")
	c.note(!slices.Equal(old.config.CPUs, next.config.CPUs), "changed the CPUs")
	for _, t := range old.targets {
		c.note(next.byName[iscsi.FoldName(t.Name)] == nil, "removed target %s", t.Name)
	}
	for _, t := range next.targets {
		was := old.byName[iscsi.FoldName(t.Name)]
		c.note(was == nil, "added target %s", t.Name)
		if was == nil {
			was = &servedTarget{Target: t.Target}
		}
		c.note(len(was.Access)+len(t.Access) > 0 && !reflect.DeepEqual(was.Access, t.Access), "changed access to %s", t.Name)
		c.note(was.Redirect != t.Redirect, "changed the redirect of %s", t.Name)
		c.noteDisks(was, t, sizes)
	}
	return c
}

func (c *changeLog) noteDisks(was, t *servedTarget, sizes map[*disk]int64) {
	limitsBefore, limits := was.diskLimits(), t.diskLimits()
	for _, number := range slices.Sorted(maps.Keys(was.disks)) {
		c.note(t.disks[number] == nil, "removed LUN %d of %s", number, t.Name)
	}
	for _, number := range slices.Sorted(maps.Keys(t.disks)) {
		d, before := t.disks[number], was.disks[number]
		c.note(before == nil, "added LUN %d of %s: %q", number, t.Name, d.config.Name)
		c.note(before != nil && before != d, "changed LUN %d of %s: %q", number, t.Name, d.config.Name)
		c.note(before != nil && limitsBefore[number] != limits[number], "changed the limit of LUN %d of %s", number, t.Name)
		if before != nil && sizes[d] != 0 {
			c.note(true, "resized LUN %d of %s from %d to %d bytes", number, t.Name, d.Size(), sizes[d])
		}
	}
}

func (t Target) diskLimits() map[uint16]Limit {
	limits := map[uint16]Limit{}
	for _, d := range t.Disks {
		limits[d.LUN] = d.Limit
	}
	return limits
}
