package lun

// A nexus with read-only access to a disk changes nothing that another nexus can see. Its gate keeps
// out the commands that write, reserve or configure, and its resets reach only its own commands.

// SetAccess is SetDisks, with the LUNs that the nexus may only read. It keeps the set, which the caller
// leaves unchanged. A unit attention tells the initiator of each LUN whose access has changed.
func (n *Nexus) SetAccess(disks map[uint16]*Disk, readOnly map[uint16]bool) {
	n.readOnly = readOnly
	n.SetDisks(disks)
	for _, p := range n.paths {
		if p.readOnly != readOnly[p.lun] {
			p.setReadOnly(readOnly[p.lun])
		}
	}
}

func (p *path) setReadOnly(readOnly bool) {
	p.disk.mu.Lock()
	defer p.disk.mu.Unlock()
	p.readOnly = readOnly
	p.disk.setGatesOf(p)
	p.raise(attentionModeChanged) // The write-protect bit is in the header of the mode pages.
}

// writeProtected reports whether the path refuses writes, whatever the reservations are.
func (p *path) writeProtected() bool {
	return gate(p.closed.Load())&protections != 0
}

// resetAlone is what a reset does when it comes through a read-only path.
func (p *path) resetAlone(notice attention) {
	d := p.disk
	d.mu.Lock()
	defer d.mu.Unlock()
	p.reset(notice)
	if d.reserver == p.nexus { // It was taken while the nexus could write.
		d.reserver = nil
	}
	d.setGates()
}
