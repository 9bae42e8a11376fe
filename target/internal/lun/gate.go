package lun

import "github.com/goiser/goiser/internal/scsi"

// gate is a set of conditions that can keep a command out. An operation names
// the gates that it must pass, and a path knows which are closed to its nexus,
// so the check is one load however many reservations there are.
type gate uint32

const (
	gateReserved        gate = 1 << iota // another nexus holds RESERVE(6)
	gateExclusiveAccess                  // a persistent reservation forbids reading
	gateWriteExclusive                   // a persistent reservation forbids writing
	gateNoMedium                         // the disk has no backend, or the nexus no longer has the disk
	gateStandby                          // another server, or none, is the active one
	gateStopped                          // this nexus has sent STOP UNIT
	gateReadOnly
	gateSoftwareProtect
	gateReadOnlyAccess // this nexus may change nothing that others can see
)

// The gates of each kind of command.
const (
	inspects   = gateReserved | gateExclusiveAccess
	configures = gateReserved | gateWriteExclusive
	unready    = gateNoMedium | gateStandby | gateStopped
	reads      = inspects | unready
	flushes    = configures | unready
	writes     = flushes | protections
	// reconfigures is for the commands that change a setting which all nexuses share.
	reconfigures = configures | gateReadOnlyAccess
	reserves     = gateReserved | gateReadOnlyAccess
	protections  = gateReadOnly | gateSoftwareProtect | gateReadOnlyAccess
)

// pass returns the error of a command that needs gates, if any is closed.
func (p *path) pass(gates gate) error {
	if closed := gate(p.closed.Load()) & gates; closed != 0 {
		return closed.refusal()
	}
	return nil
}

func (g gate) refusal() error {
	switch {
	case g&gateStandby != 0:
		return errStandby
	case g&(inspects|configures) != 0:
		return errConflict
	case g&gateNoMedium != 0:
		return check{Key: scsi.KeyNotReady, Code: scsi.CodeInterventionRequired}
	case g&gateStopped != 0:
		return check{Key: scsi.KeyNotReady, Code: scsi.CodeStartRequired}
	case g&(gateReadOnly|gateReadOnlyAccess) != 0:
		return check{Key: scsi.KeyDataProtect, Code: scsi.CodeWriteProtected}
	}
	return check{Key: scsi.KeyDataProtect, Code: scsi.CodeSoftwareWriteProtected}
}

// setGates brings every path in line with the disk's state. The caller holds mu.
func (d *Disk) setGates() {
	for p := range d.paths {
		d.setGatesOf(p)
	}
}

func (d *Disk) setGatesOf(p *path) {
	var closed gate
	closeIf := func(condition bool, g gate) {
		if condition {
			closed |= g
		}
	}
	r, ports := d.reservations.Load(), d.ports.Load()
	excluded := r.excludes(p.nexus.port)
	closeIf(d.reserver != nil && d.reserver != p.nexus, gateReserved)
	closeIf(excluded && !r.Type.AllowsReads(), gateExclusiveAccess)
	closeIf(excluded, gateWriteExclusive)
	closeIf(p.disk.blocks() == 0 || d.unreadable || p.removed, gateNoMedium)
	closeIf(ports.active != ports.self, gateStandby)
	closeIf(p.stopped, gateStopped)
	closeIf(p.disk.readOnly, gateReadOnly)
	closeIf(d.has(softwareProtect), gateSoftwareProtect)
	closeIf(p.readOnly, gateReadOnlyAccess)
	p.closed.Store(uint32(closed))
}

// change runs a command that changes the disk's state, then waits for the
// commands that the change bars: once it answers GOOD, none of them is running.
// It runs on a worker, and apply may block.
func (c *Command) change(apply func() error) error {
	d := c.disk()
	// A new volume is held until the former one's commands are back, and one of those may need changing.
	if err := c.fenceable(func() error { return nil }); err != nil {
		return err
	}
	d.changing.Lock()
	err := c.fenceable(apply)
	d.changing.Unlock()
	if err != nil {
		return err
	}
	for _, q := range d.queues() {
		q.Volume().Fence()
	}
	return nil
}

// commit is the step of a change that others see. A reset comes either before
// it, and cancels it, or after.
func (c *Command) commit(apply func()) error {
	d := c.disk()
	d.mu.Lock()
	defer d.mu.Unlock()
	if c.Aborted() {
		return errAborted
	}
	apply()
	d.setGates()
	return nil
}
