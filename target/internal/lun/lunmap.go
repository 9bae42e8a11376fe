package lun

import (
	"cmp"
	"maps"
	"slices"

	"github.com/goiser/goiser/internal/scsi"
)

// find returns the I_T_L nexus of a LUN, or nil.
func (n *Nexus) find(address uint64) *itlNexus {
	lun, ok := scsi.DecodeLUN(address)
	if !ok {
		return nil
	}
	if int(lun) < len(n.itls) && n.itls[lun].lun == lun {
		return n.itls[lun]
	}
	i, ok := slices.BinarySearchFunc(n.itls, lun, func(itl *itlNexus, lun uint16) int { return cmp.Compare(itl.lun, lun) })
	if !ok {
		return nil
	}
	return n.itls[i]
}

// SetDisks replaces the LUN map. Commands on a LUN that is removed or replaced
// are aborted, and come back as usual. Unit attentions tell the initiator.
func (n *Nexus) SetDisks(disks map[uint16]*Disk) {
	var itls, kept []*itlNexus
	for _, lun := range slices.Sorted(maps.Keys(disks)) {
		old := n.find(scsi.EncodeLUN(lun))
		if old != nil && old.disk == disks[lun] {
			itls, kept = append(itls, old), append(kept, old)
			continue
		}
		itl := disks[lun].attach(n, lun)
		if old != nil {
			itl.raise(attentionTargetReset)
			itl.raise(attentionCapacityChanged)
		}
		itls = append(itls, itl)
	}
	if len(kept) != len(itls) || len(kept) != len(n.itls) {
		for _, itl := range kept {
			itl.raise(attentionLUNsChanged)
		}
	}
	for _, itl := range n.itls {
		if disks[itl.lun] != itl.disk {
			itl.remove()
		}
	}
	n.mu.Lock()
	n.itls = itls
	n.mu.Unlock()
}

func (d *Disk) attach(n *Nexus, lun uint16) *itlNexus {
	itl := &itlNexus{nexus: n, disk: d, lun: lun, readOnly: n.readOnly[lun]}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.itls[itl] = struct{}{}
	d.updateRestrictionsOf(itl)
	return itl
}

// remove aborts the commands of an I_T_L nexus, which is detached once all of them are back. If the session has
// no other LUN for the logical unit, it also loses its RESERVE(6).
func (itl *itlNexus) remove() {
	d := itl.disk
	d.mu.Lock()
	itl.removed = true
	d.updateRestrictionsOf(itl)
	itl.abort()
	if d.reserve6Holder == itl.nexus && !d.reachedBy(itl.nexus) {
		d.reserve6Holder = nil
		d.updateRestrictions()
	}
	d.mu.Unlock()
	if itl.oldest == nil {
		itl.detach()
	} else {
		itl.nexus.leaving = append(itl.nexus.leaving, itl)
	}
}

// reachedBy reports whether a session still has a LUN for the logical unit. The caller holds mu.
func (u *logicalUnit) reachedBy(n *Nexus) bool {
	for itl := range u.itls {
		if itl.nexus == n && !itl.removed {
			return true
		}
	}
	return false
}

func (itl *itlNexus) detach() {
	itl.nexus.leaving = slices.DeleteFunc(itl.nexus.leaving, func(other *itlNexus) bool { return other == itl })
	d := itl.disk
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.itls, itl)
	d.itlGone.Broadcast()
}

// currentITLs returns the I_T_L nexuses to a worker. One that is removed afterwards has restrictNoMedium for
// good, so its volume refuses every lock that the worker asks for.
func (n *Nexus) currentITLs() []*itlNexus {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.itls
}
