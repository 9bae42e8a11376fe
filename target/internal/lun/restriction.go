package lun

import "github.com/goiser/goiser/internal/scsi"

// restriction is a set of conditions that can make a disk refuse a command. The command table lists those that
// block each command, and each I_T_L nexus keeps those that are in force for it. So the check is one atomic
// load, however many reservations there are.
type restriction uint32

const (
	restrictReserved        restriction = 1 << iota // another nexus holds RESERVE(6)
	restrictExclusiveAccess                         // a persistent reservation forbids reading
	restrictWriteExclusive                          // a persistent reservation forbids writing
	restrictNoMedium                                // the disk has no backend, or the nexus no longer has the disk
	restrictStandby                                 // another server, or none, is the active one
	restrictStopped                                 // this nexus has sent STOP UNIT
	restrictReadOnly
	restrictSoftwareProtect
	restrictReadOnlyAccess // this nexus may change nothing that others can see
)

// The restrictions that block each kind of command.
const (
	inspects   = restrictReserved | restrictExclusiveAccess
	configures = restrictReserved | restrictWriteExclusive
	unready    = restrictNoMedium | restrictStandby | restrictStopped
	reads      = inspects | unready
	flushes    = configures | unready
	writes     = flushes | protections
	// reconfigures is for the commands that change a setting which all nexuses share.
	reconfigures = configures | restrictReadOnlyAccess
	reserves     = restrictReserved | restrictReadOnlyAccess
	protections  = restrictReadOnly | restrictSoftwareProtect | restrictReadOnlyAccess
)

// checkRestrictions returns the error for a command, if any restriction that blocks it is in force.
func (itl *itlNexus) checkRestrictions(blockedBy restriction) error {
	if inForce := restriction(itl.restrictions.Load()) & blockedBy; inForce != 0 {
		return inForce.refusal()
	}
	return nil
}

func (r restriction) refusal() error {
	switch {
	case r&restrictStandby != 0:
		return errStandby
	case r&(inspects|configures) != 0:
		return errConflict
	case r&restrictNoMedium != 0:
		return checkCondition{Key: scsi.KeyNotReady, Code: scsi.CodeInterventionRequired}
	case r&restrictStopped != 0:
		return checkCondition{Key: scsi.KeyNotReady, Code: scsi.CodeStartRequired}
	case r&(restrictReadOnly|restrictReadOnlyAccess) != 0:
		return checkCondition{Key: scsi.KeyDataProtect, Code: scsi.CodeWriteProtected}
	}
	return checkCondition{Key: scsi.KeyDataProtect, Code: scsi.CodeSoftwareWriteProtected}
}

// updateRestrictions brings every I_T_L nexus in line with the disk's state. The caller holds mu.
func (d *Disk) updateRestrictions() {
	for itl := range d.itls {
		d.updateRestrictionsOf(itl)
	}
}

func (d *Disk) updateRestrictionsOf(itl *itlNexus) {
	var inForce restriction
	restrictIf := func(condition bool, r restriction) {
		if condition {
			inForce |= r
		}
	}
	r, alua := d.reservations.Load(), d.alua.Load()
	excluded := r.excludes(itl.nexus.id)
	restrictIf(d.reserve6Holder != nil && d.reserve6Holder != itl.nexus, restrictReserved)
	restrictIf(excluded && !r.Type.AllowsReads(), restrictExclusiveAccess)
	restrictIf(excluded, restrictWriteExclusive)
	restrictIf(itl.disk.blocks() == 0 || d.unreadable || itl.removed, restrictNoMedium)
	restrictIf(alua.active != alua.self, restrictStandby)
	restrictIf(itl.stopped, restrictStopped)
	restrictIf(itl.disk.readOnly, restrictReadOnly)
	restrictIf(d.has(softwareProtect), restrictSoftwareProtect)
	restrictIf(itl.readOnly, restrictReadOnlyAccess)
	itl.restrictions.Store(uint32(inForce))
}
