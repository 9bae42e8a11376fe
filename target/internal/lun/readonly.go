package lun

// A nexus with read-only access to a disk changes nothing that another nexus can see. restrictReadOnlyAccess
// blocks its commands that write, reserve or configure, and its resets reach only its own commands.

// SetAccess is SetDisks, with the LUNs that the nexus may only read. It keeps the set, which the caller
// leaves unchanged. A unit attention tells the initiator of each LUN whose access has changed.
func (n *Nexus) SetAccess(disks map[uint16]*Disk, readOnly map[uint16]bool) {
	n.readOnly = readOnly
	n.SetDisks(disks)
	for _, itl := range n.itls {
		if itl.readOnly != readOnly[itl.lun] {
			itl.setReadOnly(readOnly[itl.lun])
		}
	}
}

func (itl *itlNexus) setReadOnly(readOnly bool) {
	itl.disk.mu.Lock()
	defer itl.disk.mu.Unlock()
	itl.readOnly = readOnly
	itl.disk.updateRestrictionsOf(itl)
	itl.raise(attentionModeChanged) // The write-protect bit is in the header of the mode pages.
}

// writeProtected reports whether the I_T_L nexus refuses writes, whatever the reservations are.
func (itl *itlNexus) writeProtected() bool {
	return restriction(itl.restrictions.Load())&protections != 0
}

// resetReadOnly is a reset that a read-only I_T_L nexus has asked for. It affects no other nexus's commands.
func (itl *itlNexus) resetReadOnly(notice attention) {
	d := itl.disk
	d.mu.Lock()
	defer d.mu.Unlock()
	itl.reset(notice)
	if d.reserve6Holder == itl.nexus { // It was taken while the nexus could write.
		d.reserve6Holder = nil
	}
	d.updateRestrictions()
}
