package lun

import (
	"encoding/hex"
	"strings"
)

func persistentReserveIn(c *Command, report func(*Disk, *reservations) []byte) error {
	d := c.disk()
	if err := d.checkNoReserve6(); err != nil {
		return err
	}
	return c.reply(report(d, d.reservations.Load()))
}

// withHeader puts the generation and a length before a report.
func (r *reservations) withHeader(body []byte) []byte {
	return append(be.AppendUint32(be.AppendUint32(nil, r.generation), uint32(len(body))), body...)
}

func (*Disk) readKeys(r *reservations) []byte {
	var b []byte
	for _, entry := range r.Registrations {
		b = be.AppendUint64(b, entry.Key)
	}
	return r.withHeader(b)
}

func (*Disk) readReservation(r *reservations) []byte {
	if r.Type == 0 {
		return r.withHeader(nil)
	}
	var b [16]byte
	be.PutUint64(b[:], r.keyOf(r.Holder))
	b[13] = byte(r.Type)
	return r.withHeader(b[:])
}

func (d *Disk) reportCapabilities(r *reservations) []byte {
	const (
		compatibleHandling, allTargetPorts, canPersist = 0x10, 0x04, 0x01
		typesValid, persisting                         = 0x80, 0x01
		// TEST UNIT READY passes any reservation, and commands that only report,
		// such as MODE SENSE, pass those that allow reads.
		allowedCommands = 3 << 4
	)
	return []byte{
		0, 8,
		compatibleHandling | allTargetPorts | bit(d.canPersist(), canPersist),
		typesValid | allowedCommands | bit(r.Persist, persisting),
		0xea, 0x01, // a bit for each of the six types
		0, 0,
	}
}

func (d *Disk) readFullStatus(r *reservations) []byte {
	const allTargetPorts, holder = 0x02, 0x01
	var b []byte
	for _, entry := range r.Registrations {
		holds, id := r.heldBy(entry.Port), entry.Port.transportID()
		var head [24]byte
		be.PutUint64(head[0:], entry.Key)
		head[12], head[13] = bit(entry.AllTargetPorts, allTargetPorts)|bit(holds, holder), bit(holds, byte(r.Type))
		be.PutUint16(head[18:], d.alua.Load().self)
		be.PutUint32(head[20:], uint32(len(id)))
		b = append(append(b, head[:]...), id...)
	}
	return r.withHeader(b)
}

// The TransportID of an iSCSI initiator port.
const (
	iSCSIPortID   = 0x45
	isidSeparator = ",i,0x"
	maxNameLength = 223
)

func (p nexusID) transportID() []byte {
	name := nullPadded(p.Initiator + isidSeparator + p.ISID)
	return append(be.AppendUint16([]byte{iSCSIPortID, 0}, uint16(len(name))), name...)
}

func parseTransportID(id []byte, target string) (nexusID, bool) {
	if len(id) < 4 || id[0] != iSCSIPortID || int(be.Uint16(id[2:])) != len(id)-4 {
		return nexusID{}, false
	}
	text, _, _ := strings.Cut(string(id[4:]), "\x00")
	name, isid, _ := strings.Cut(strings.ToLower(text), isidSeparator)
	decoded, err := hex.DecodeString(isid)
	return nexusID{name, isid, target}, err == nil && len(decoded) == 6 && name != "" && len(name) <= maxNameLength
}
