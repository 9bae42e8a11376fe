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
	p := &path{nexus: n, disk: d, lun: lun, holds: 1}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.paths[p] = struct{}{}
	d.setGatesOf(p)
	return p
}

// remove aborts what runs on a path. Its nexus lets go when all of that is back.
func (p *path) remove() {
	d := p.disk
	d.mu.Lock()
	p.removed = true
	d.setGatesOf(p)
	p.abort()
	d.mu.Unlock()
	p.nexus.leaving = append(p.nexus.leaving, p)
	if p.oldest == nil {
		p.depart()
	}
}

func (p *path) depart() {
	p.nexus.leaving = slices.DeleteFunc(slices.Clone(p.nexus.leaving), func(other *path) bool { return other == p })
	p.release()
}

// holdPaths is how a worker gets the nexus's paths. It must release each.
func (n *Nexus) holdPaths() (held []*path) {
	n.mu.Lock()
	paths := n.paths
	n.mu.Unlock()
	for _, p := range paths {
		p.disk.mu.Lock()
		if !p.removed {
			p.holds++
			held = append(held, p)
		}
		p.disk.mu.Unlock()
	}
	return held
}

// release ends a hold. With the last the path is gone, and with a nexus's last
// path to the disk, its RESERVE(6).
func (p *path) release() {
	d := p.disk
	d.mu.Lock()
	defer d.mu.Unlock()
	if p.holds--; p.holds > 0 {
		return
	}
	delete(d.paths, p)
	d.pathGone.Broadcast()
	if d.reserver != p.nexus {
		return
	}
	for other := range d.paths {
		if other.nexus == p.nexus {
			return
		}
	}
	d.reserver = nil
	d.setGates()
}
