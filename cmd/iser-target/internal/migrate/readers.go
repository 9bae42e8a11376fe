package migrate

import (
	"maps"
	"slices"

	"github.com/goiser/goiser/internal/config"
)

// shareWithReaders handles storage that is writable as one LUN and read-only as another, which is how tgt gives a
// backup host read-only access. Our server treats both LUNs as one disk, so the disk becomes writable and the
// reader's rules become read-only.
func (im *importer) shareWithReaders() {
	type writer struct {
		disk    config.Disk
		portals portals
	}
	writers := map[string]writer{}
	for _, e := range im.exports {
		for _, disk := range e.disks {
			kind, _ := config.SplitPath(disk.Path)
			if _, taken := writers[disk.Path]; !taken && !disk.ReadOnly && len(e.grants) > 0 && kind != config.Memory && kind != config.Null {
				writers[disk.Path] = writer{disk, e.portals}
			}
		}
	}
	for _, e := range im.exports {
		for i, disk := range e.disks {
			w, shared := writers[disk.Path]
			if !shared || !disk.ReadOnly || logicalBlockOf(disk) != logicalBlockOf(w.disk) || len(e.portals.shared(w.portals)) == 0 {
				continue
			}
			w.disk.LUN, disk.ReadOnly = disk.LUN, false
			if disk != w.disk {
				im.note("%s LUN %d: gets the serial number, NAA and settings of the writable LUN on %q, as the two are one disk", e.name, *disk.LUN, disk.Path)
			}
			e.disks[i] = w.disk
			for j := range e.grants {
				e.grants[j].protect(*disk.LUN)
			}
		}
	}
}

// protect makes one of the target's LUNs read-only, under whichever numbers the grant shows it.
func (g *grant) protect(lun int) {
	if g.readOnly == nil {
		g.readOnly = map[int]bool{}
	}
	if g.luns == nil {
		g.readOnly[lun] = true
	}
	for seen, actual := range g.luns {
		if actual == lun {
			g.readOnly[seen] = true
		}
	}
}

// protectedLUNs returns the LUNs that a rule must make read-only, because their disks are writable. It
// also reports whether the initiator may write to nothing at all.
func (g grant) protectedLUNs(disks map[int]config.Disk) (luns []int, all bool) {
	shown := g.luns
	if shown == nil {
		shown = map[int]int{}
		for lun := range disks {
			shown[lun] = lun
		}
	}
	all = true
	for _, seen := range slices.Sorted(maps.Keys(shown)) {
		switch disk, exists := disks[shown[seen]]; {
		case !exists || disk.ReadOnly:
		case g.readOnly[seen]:
			luns = append(luns, seen)
		default:
			all = false
		}
	}
	return luns, all
}
