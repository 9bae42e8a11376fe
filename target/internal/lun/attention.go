package lun

import (
	"math/bits"

	"github.com/goiser/goiser/internal/scsi"
)

// attention is a unit attention condition. A path keeps a set of them, and
// reports them in this order. Servers that share a disk exchange these numbers.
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

// raise may be called from any goroutine.
func (p *path) raise(a attention) { p.attentions.Or(1 << a) }

// raiseAll tells every nexus but one, which may be nil. The caller holds mu.
func (d *Disk) raiseAll(a attention, except *Nexus) {
	for p := range d.paths {
		if p.nexus != except {
			p.raise(a)
		}
	}
}

// takeAttention clears and returns the first condition, if there is any. Only
// the owner of the nexus calls it.
func (p *path) takeAttention() error {
	pending := p.attentions.Load()
	if pending == 0 {
		return nil
	}
	first := bits.TrailingZeros32(pending)
	p.attentions.And(^(1 << first))
	return check{Key: scsi.KeyUnitAttention, Code: attentionCodes[first]}
}

// effect is what a change of reservations does to a port's sessions.
type effect struct {
	Port   port      `json:"port"`
	Notice attention `json:"notice"`
	Abort  bool      `json:"abort,omitzero"`
}

type effects []effect

// notify applies effects. Their cause, if it is a command of this server, is
// spared them. The caller holds mu.
func (d *Disk) notify(all effects, cause *Command) {
	for p := range d.paths {
		for _, e := range all {
			if e.Port != p.nexus.port {
				continue
			}
			if (cause == nil || p.nexus != cause.nexus) && e.Notice < attention(len(attentionCodes)) {
				p.raise(e.Notice)
			}
			if e.Abort {
				if cause != nil && p == cause.path {
					cause.fate.CompareAndSwap(fateOpen, fateSpared)
				}
				p.abort()
			}
		}
	}
}
