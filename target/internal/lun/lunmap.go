package lun

import (
	"cmp"
	"maps"
	"slices"

	"github.com/goiser/goiser/internal/scsi"
)

// find returns the path to a LUN, or nil.
func (n *Nexus) find(address uint64) *path {
	lun, ok := scsi.DecodeLUN(address)
	if !ok {
		return nil
	}
	if int(lun) < len(n.paths) && n.paths[lun].lun == lun {
		return n.paths[lun]
	}
	i, ok := slices.BinarySearchFunc(n.paths, lun, func(p *path, lun uint16) int { return cmp.Compare(p.lun, lun) })
	if !ok {
		return nil
	}
	return n.paths[i]
}

// SetDisks replaces the LUN map. Commands on a LUN that is removed or replaced
// are aborted, and come back as usual. Unit attentions tell the initiator.
func (n *Nexus) SetDisks(disks map[uint16]*Disk) {
	var paths, kept []*path
	for _, lun := range slices.Sorted(maps.Keys(disks)) {
		old := n.find(scsi.EncodeLUN(lun))
		if old != nil && old.disk == disks[lun] {
			paths, kept = append(paths, old), append(kept, old)
			continue
		}
		p := disks[lun].join(n, lun)
		if old != nil {
			p.raise(attentionTargetReset)
			p.raise(attentionCapacityChanged)
		}
		paths = append(paths, p)
	}
	if len(kept) != len(paths) || len(kept) != len(n.paths) {
		for _, p := range kept {
			p.raise(attentionLUNsChanged)
		}
	}
	for _, p := range n.paths {
		if disks[p.lun] != p.disk {
			p.remove()
		}
	}
	n.mu.Lock()
	n.paths = paths
	n.mu.Unlock()
}

func (d *Disk) join(n *Nexus, lun uint16) *path {
	p := &path{nexus: n, disk: d, lun: lun, readOnly: n.readOnly[lun]}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.paths[p] = struct{}{}
	d.setGatesOf(p)
	return p
}

// remove aborts what runs on a path. With a nexus's last path to the logical unit, it ends its
// RESERVE(6). The path is gone when all of its commands are back.
func (p *path) remove() {
	d := p.disk
	d.mu.Lock()
	p.removed = true
	d.setGatesOf(p)
	p.abort()
	if d.reserver == p.nexus && !d.reachedBy(p.nexus) {
		d.reserver = nil
		d.setGates()
	}
	d.mu.Unlock()
	if p.oldest == nil {
		p.depart()
	} else {
		p.nexus.leaving = append(p.nexus.leaving, p)
	}
}

// reachedBy reports whether a nexus has a path that is not removed. The caller holds mu.
func (u *logicalUnit) reachedBy(n *Nexus) bool {
	for p := range u.paths {
		if p.nexus == n && !p.removed {
			return true
		}
	}
	return false
}

func (p *path) depart() {
	p.nexus.leaving = slices.DeleteFunc(p.nexus.leaving, func(other *path) bool { return other == p })
	d := p.disk
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.paths, p)
	d.pathGone.Broadcast()
}

// currentPaths is how a worker gets the nexus's paths. One that is removed later has a gate closed
// for good, so its volume refuses every lock.
func (n *Nexus) currentPaths() []*path {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.paths
}
