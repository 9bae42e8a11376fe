package rig

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
)

// Peer is an iSCSI initiator on TCP that sends only what it is told to. Its framing is its own, not
// the product's.
type Peer struct {
	Conn net.Conn
	// ISID is random until set.
	ISID [6]byte
	// CmdSN is what the next request gets.
	CmdSN                    uint32
	HeaderDigest, DataDigest bool

	t              testing.TB
	tag, expStatSN uint32
}

// Connect opens a connection to a host:port.
func Connect(t testing.TB, address string) *Peer {
	t.Helper()
	conn, err := net.Dial("tcp", address)
	Check(t, err)
	t.Cleanup(func() { conn.Close() })
	p := &Peer{Conn: conn, ISID: [6]byte{0x80}, t: t}
	_, _ = rand.Read(p.ISID[1:]) // It never fails.
	return p
}

// Request returns a header with the next task tag and the sequence numbers.
func (p *Peer) Request(op iscsi.Opcode, flags iscsi.Flags, immediate bool) iscsi.Header {
	p.tag++
	h := iscsi.NewHeader(op, flags, p.tag)
	h.Set(iscsi.CmdSN, p.CmdSN)
	h.Set(iscsi.ExpStatSN, p.expStatSN)
	if immediate {
		h.SetImmediate()
	} else {
		p.CmdSN++
	}
	return h
}

func digest(wire, of []byte) []byte {
	return binary.LittleEndian.AppendUint32(wire, crc32.Checksum(of, crc32.MakeTable(crc32.Castagnoli)))
}

// Encode returns the wire form of a PDU.
func (p *Peer) Encode(h iscsi.Header, data []byte) []byte {
	h.SetDataLength(len(data))
	wire := h[:]
	if p.HeaderDigest {
		wire = digest(wire, wire)
	}
	start := len(wire)
	wire = append(append(wire, data...), make([]byte, -len(data)&3)...)
	if p.DataDigest && len(data) > 0 {
		wire = digest(wire, wire[start:])
	}
	return wire
}

// Send sends a PDU. If the target has hung up, the next receive reports that.
func (p *Peer) Send(h iscsi.Header, data []byte) { _, _ = p.Conn.Write(p.Encode(h, data)) }

// Next returns the next PDU, or false if the target has closed the connection.
func (p *Peer) Next() (iscsi.PDU, bool) {
	p.t.Helper()
	_ = p.Conn.SetReadDeadline(time.Now().Add(Timeout)) // The read fails too.
	header, ok := p.read(iscsi.HeaderSize, p.HeaderDigest)
	if !ok {
		return iscsi.PDU{}, false
	}
	h := (*iscsi.Header)(header)
	data, ok := p.read((h.DataLength()+3)&^3, p.DataDigest && h.DataLength() > 0)
	if !ok {
		return iscsi.PDU{}, false
	}
	if h.AdvancesStatSN() {
		p.expStatSN = h.Get(iscsi.StatSN) + 1
	}
	return iscsi.PDU{Header: h, Data: data[:h.DataLength()]}, true
}

func (p *Peer) read(n int, digested bool) ([]byte, bool) {
	p.t.Helper()
	wire := make([]byte, n, n+crc32.Size)
	if digested {
		wire = wire[:cap(wire)]
	}
	if _, err := io.ReadFull(p.Conn, wire); errors.Is(err, os.ErrDeadlineExceeded) {
		p.t.Fatal("the target neither answers nor closes the connection")
	} else if err != nil {
		return nil, false
	}
	if digested {
		Same(p.t, "the target's digest", wire[n:], digest(nil, wire[:n]))
	}
	return wire[:n], true
}

// Receive returns the next PDU that is not the target's own ping, which it answers.
func (p *Peer) Receive() iscsi.PDU {
	p.t.Helper()
	for deadline := time.Now().Add(Timeout); ; {
		pdu, ok := p.Next()
		switch {
		case !ok:
			p.t.Fatal("the target closed the connection")
		case pdu.Opcode() != iscsi.OpNOPIn || pdu.Get(iscsi.TaskTag) != iscsi.NoTag:
			return pdu
		case time.Now().After(deadline):
			p.t.Fatal("the target sends nothing but pings")
		case pdu.Get(iscsi.TransferTag) != iscsi.NoTag:
			h := p.Request(iscsi.OpNOPOut, iscsi.Final, true)
			h.SetLUN(pdu.LUN())
			h.Set(iscsi.TaskTag, iscsi.NoTag)
			h.Set(iscsi.TransferTag, pdu.Get(iscsi.TransferTag))
			p.Send(h, nil)
		}
	}
}

// Expect is Receive for a PDU that must be of one type.
func (p *Peer) Expect(op iscsi.Opcode) iscsi.PDU {
	p.t.Helper()
	pdu := p.Receive()
	if pdu.Opcode() != op {
		p.t.Fatalf("got the PDU %x, want opcode %#x", pdu.Header[:], op)
	}
	return pdu
}

// ExpectClose waits for the target to close the connection, and returns what it sent before.
func (p *Peer) ExpectClose() (sent []iscsi.PDU) {
	p.t.Helper()
	for pdu, ok := p.Next(); ok; pdu, ok = p.Next() {
		sent = append(sent, pdu)
	}
	return sent
}

// Step sends one login request with key=value items, and returns the response and its keys.
func (p *Peer) Step(current, next iscsi.Stage, items ...string) (iscsi.PDU, map[string]string) {
	p.t.Helper()
	h := p.Request(iscsi.OpLogin, iscsi.StageFlags(current, next), true)
	h.Set(iscsi.TaskTag, 0)
	*h.ISID() = p.ISID
	p.Send(h, []byte(strings.Join(append(items, ""), "\x00")))
	response := p.Expect(iscsi.OpLoginResponse)
	text, err := iscsi.ParseText(response.Data)
	Check(p.t, err)
	keys := make(map[string]string)
	for _, pair := range text {
		keys[pair.Key] = pair.Value
	}
	return response, keys
}

// Login logs in without authentication, offering key=value items, and returns the target's keys.
// Without a target's name the session is for discovery.
func (p *Peer) Login(initiator, target string, items ...string) map[string]string {
	p.t.Helper()
	kind := "TargetName=" + target
	if target == "" {
		kind = "SessionType=Discovery"
	}
	response, keys := p.Step(iscsi.OperationalStage, iscsi.FullFeature, append([]string{"InitiatorName=" + initiator, kind}, items...)...)
	if response.LoginStatus() != iscsi.LoginOK || !response.Has(iscsi.Transit) {
		p.t.Fatalf("login: %v, with the flags %#x", response.LoginStatus(), response.Flags())
	}
	p.HeaderDigest, p.DataDigest = keys["HeaderDigest"] == "CRC32C", keys["DataDigest"] == "CRC32C"
	return keys
}

// Command returns the header of a SCSI command that moves length bytes, as flags say.
func (p *Peer) Command(lun uint16, cdb scsi.CDB, flags iscsi.Flags, length int) iscsi.Header {
	h := p.Request(iscsi.OpCommand, iscsi.Final|flags|iscsi.Flags(scsi.TaskSimple), false)
	h.SetLUN(scsi.EncodeLUN(lun))
	h.Set(iscsi.ExpectedLength, uint32(length))
	*h.CDB() = cdb
	return h
}

// SendData answers an R2T from all of a command's data.
func (p *Peer) SendData(r2t iscsi.PDU, data []byte) {
	start := int(r2t.Get(iscsi.BufferOffset))
	end := start + int(r2t.Get(iscsi.DesiredLength))
	for offset := start; offset < end; offset += iscsi.LoginSegment {
		h := iscsi.NewHeader(iscsi.OpDataOut, 0, r2t.Get(iscsi.TaskTag))
		if offset+iscsi.LoginSegment >= end {
			h.Raise(iscsi.Final)
		}
		h.SetLUN(r2t.LUN())
		h.Set(iscsi.TransferTag, r2t.Get(iscsi.TransferTag))
		h.Set(iscsi.ExpStatSN, p.expStatSN)
		h.Set(iscsi.DataSN, uint32((offset-start)/iscsi.LoginSegment))
		h.Set(iscsi.BufferOffset, uint32(offset))
		p.Send(h, data[offset:min(end, offset+iscsi.LoginSegment)])
	}
}

// Reply is how a SCSI command ended.
type Reply struct {
	// Header is that of the PDU with the status.
	Header *iscsi.Header
	Status scsi.Status
	Sense  scsi.Sense
	Data   []byte
}

// Do runs a command that reads up to in bytes, or writes out. No other may be in flight.
func (p *Peer) Do(lun uint16, cdb scsi.CDB, in int, out []byte) Reply {
	p.t.Helper()
	var flags iscsi.Flags
	if in > 0 {
		flags = iscsi.Reads
	} else if len(out) > 0 {
		flags = iscsi.Writes
	}
	p.Send(p.Command(lun, cdb, flags, in+len(out)), nil)
	return p.Finish(out)
}

// Finish sends and receives data until a command's status comes.
func (p *Peer) Finish(out []byte) (reply Reply) {
	p.t.Helper()
	for reply.Header == nil {
		switch pdu := p.Receive(); pdu.Opcode() {
		case iscsi.OpR2T:
			p.SendData(pdu, out)
		case iscsi.OpDataIn:
			reply.Data = append(reply.Data, pdu.Data...)
			if pdu.Has(iscsi.HasStatus) {
				reply.Header = pdu.Header
			}
		case iscsi.OpResponse:
			reply.Header = pdu.Header
			reply.Sense, _ = scsi.ParseSense(pdu.Data[min(2, len(pdu.Data)):])
		default:
			p.t.Fatalf("got the PDU %x in answer to a command", pdu.Header[:])
		}
	}
	reply.Status = scsi.Status(reply.Header.Status())
	return reply
}

// Attentions clears a LUN's unit attentions, and returns them.
func (p *Peer) Attentions(lun uint16) (codes []scsi.Code) {
	p.t.Helper()
	for range 16 {
		reply := p.Do(lun, scsi.TestUnitReady(), 0, nil)
		if reply.Sense.Key != scsi.KeyUnitAttention {
			return codes
		}
		codes = append(codes, reply.Sense.Code)
	}
	p.t.Fatalf("the unit attentions do not end: %v", codes)
	return nil
}
