package lun

import "github.com/goiser/goiser/internal/scsi"

// A server's portals are one portal group, and so one target port, alone in its
// target port group. Port and group both have the server's number.
const portalGroupTag = 1

// aluaState is the state of asymmetric logical unit access (ALUA).
type aluaState struct {
	count, self uint16
	active      uint16 // The active group, or zero. The others stand by.
}

// singlePortState is the state of a disk that is not shared.
var singlePortState = aluaState{count: 1, self: 1, active: 1}

// Asymmetric access states.
const (
	activeOptimized = 0x0
	standby         = 0x2
)

func (p *aluaState) stateOf(group uint16) byte {
	if group == p.active {
		return activeOptimized
	}
	return standby
}

// extendedHeader is a parameter data format of REPORT TARGET PORT GROUPS.
const extendedHeader = 0x20

func reportTargetPortGroups(c *Command) error {
	const supportsActiveOptimized, supportsStandby = 0x01, 0x04
	d := c.disk()
	ports, supported := d.alua.Load(), supportsActiveOptimized|bit(d.shared(), supportsStandby)
	b := make([]byte, 4)
	if c.CDB[1]&extendedHeader != 0 {
		b = append(b, extendedHeader>>1, 0, 0, 0)
	}
	for group := uint16(1); group <= ports.count; group++ {
		b = be.AppendUint16(append(b, ports.stateOf(group), supported), group)
		b = be.AppendUint32(append(b, 0, 0, 0, 1), uint32(group))
	}
	be.PutUint32(b, uint32(len(b)-4))
	return c.reply(b)
}

func setTargetPortGroups(c *Command) error {
	d := c.disk()
	takeOver, err := d.alua.Load().parseStates(c.parameters())
	if err != nil || !takeOver {
		return err
	}
	pending := c.itl.attentions.Load()
	if err := d.volume.Call(d.volume.Shared().TakeOver); err != nil {
		d.volume.LogFailure(err)
		return checkCondition{Key: scsi.KeyHardwareError, Code: scsi.CodeSetPortGroupsFailed}
	}
	c.itl.attentions.And(pending | ^uint32(1<<attentionAccessChanged)) // The sender made the change, so it needs no unit attention.
	return nil
}

// parseStates reports whether a parameter list asks this server to take over.
// That is the one change that it can make.
func (p *aluaState) parseStates(list []byte) (takeOver bool, err error) {
	const headerLength, descriptorLength = 4, 4
	if len(list)%descriptorLength != 0 {
		return false, illegal(scsi.CodeParameterListLength)
	}
	changesAnother := 0 // where, if anywhere
	seen := map[uint16]bool{}
	for at := headerLength; at < len(list); at += descriptorLength {
		state, group := list[at]&0x0f, be.Uint16(list[at+2:])
		switch {
		case group == 0 || group > p.count || seen[group]:
			return false, badParameter(at + 2)
		case state == activeOptimized && group == p.self:
			takeOver = true
		case state != standby:
			return false, badParameter(at)
		case group == p.active:
			changesAnother = at
		}
		seen[group] = true
	}
	if changesAnother != 0 && !takeOver {
		return false, badParameter(changesAnother)
	}
	return takeOver, nil
}
