package lun

import (
	"math/bits"

	"github.com/goiser/goiser/internal/scsi"
)

// attention is a unit attention condition. An I_T_L nexus keeps a set of them, and reports them in this order.
// Servers that share a disk exchange these numbers, so they must not change.
type attention uint

const (
	attentionTargetReset attention = iota
	attentionLUNReset
	attentionReservationsPreempted
	attentionRegistrationsPreempted
	attentionReservationsReleased
	attentionAccessChanged
	attentionModeChanged
	attentionCapacityChanged
	attentionLUNsChanged
)

var attentionCodes = [...]scsi.Code{
	attentionTargetReset:            scsi.CodePowerOnOrReset,
	attentionLUNReset:               scsi.CodeDeviceReset,
	attentionReservationsPreempted:  scsi.CodeReservationsPreempted,
	attentionRegistrationsPreempted: scsi.CodeRegistrationsPreempted,
	attentionReservationsReleased:   scsi.CodeReservationsReleased,
	attentionModeChanged:            scsi.CodeModeParametersChanged,
	attentionAccessChanged:          scsi.CodeAccessStateChanged,
	attentionCapacityChanged:        scsi.CodeCapacityChanged,
	attentionLUNsChanged:            scsi.CodeReportedLUNsChanged,
}

// raise establishes a unit attention. Any goroutine may call it.
func (itl *itlNexus) raise(a attention) { itl.attentions.Or(1 << a) }

// raiseAll establishes a unit attention for every nexus but one, which may be nil. The caller holds mu.
func (d *Disk) raiseAll(a attention, except *Nexus) {
	for itl := range d.itls {
		if itl.nexus != except {
			itl.raise(a)
		}
	}
}

// takeAttention clears and returns the first condition, if there is any. Only
// the owner of the nexus calls it.
func (itl *itlNexus) takeAttention() error {
	pending := itl.attentions.Load()
	if pending == 0 {
		return nil
	}
	first := bits.TrailingZeros32(pending)
	itl.attentions.And(^(1 << first))
	return checkCondition{Key: scsi.KeyUnitAttention, Code: attentionCodes[first]}
}

// effect is what a change of reservations does to a port's sessions.
type effect struct {
	Port   nexusID   `json:"port"`
	Notice attention `json:"notice"`
	Abort  bool      `json:"abort,omitzero"`
}

type effects []effect

// notify raises the unit attentions of a change of reservations, and aborts the commands that it preempts. If
// cause is a command of this server, its nexus gets no unit attention and it is not aborted itself. The caller
// holds mu.
func (d *Disk) notify(all effects, cause *Command) {
	for itl := range d.itls {
		for _, e := range all {
			if e.Port != itl.nexus.id {
				continue
			}
			if (cause == nil || itl.nexus != cause.nexus) && e.Notice < attention(len(attentionCodes)) {
				itl.raise(e.Notice)
			}
			if e.Abort {
				if cause != nil && itl == cause.itl {
					cause.abortState.CompareAndSwap(abortByEpoch, exemptFromAbort)
				}
				itl.abort()
			}
		}
	}
}
