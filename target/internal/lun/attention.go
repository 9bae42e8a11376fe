package lun

import (
	"math/bits"

	"github.com/goiser/goiser/internal/scsi"
)

// attention is a unit attention condition. A path keeps a set of them, and
// reports them in this order.
type attention uint

const (
	attentionTargetReset attention = iota
	attentionLUNReset
	attentionReservationsPreempted
	attentionRegistrationsPreempted
	attentionReservationsReleased
	attentionModeChanged
)

var attentionCodes = [...]scsi.Code{
	attentionTargetReset:            scsi.CodePowerOnOrReset,
	attentionLUNReset:               scsi.CodeDeviceReset,
	attentionReservationsPreempted:  scsi.CodeReservationsPreempted,
	attentionRegistrationsPreempted: scsi.CodeRegistrationsPreempted,
	attentionReservationsReleased:   scsi.CodeReservationsReleased,
	attentionModeChanged:            scsi.CodeModeParametersChanged,
}

// raise may be called from any goroutine.
func (p *path) raise(a attention) { p.attentions.Or(1 << a) }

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
