package initiator_test

import (
	"encoding/binary"
	"io"
	"net"
	"sync"
	"testing"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
)

const mockSize = 1 << 20

// mock is a target that does as a test says. By itself it is a plain disk with a write cache, and
// without FUA, WRITE SAME or UNMAP. Hooks run with the medium's lock held.
type mock struct {
	*medium
	listener net.Listener
	conns    []net.Conn

	name, serial string
	group        uint16 // With ALUA, if not zero.
	pages        map[scsi.VPDPage][]byte
	// Each hook reports whether it has dealt with the request.
	pduHook     func(*mockConn, iscsi.PDU) bool
	commandHook func(*command) bool
}

// medium is what the mocks of one disk share.
type medium struct {
	sync.Mutex
	bytes   []byte
	active  uint16
	opcodes []scsi.Opcode // Of the commands that were carried out.
}

type mockConn struct {
	net.Conn
	sequence iscsi.Sequence
}

type command struct {
	iscsi.PDU
	conn *mockConn
	cdb  scsi.CDB
}

func newMock(t testing.TB, shared *medium) *mock {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	if shared == nil {
		shared = &medium{bytes: make([]byte, mockSize)}
	}
	m := &mock{medium: shared, listener: listener, name: targetName, serial: "mock", pages: map[scsi.VPDPage][]byte{}}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			m.change(func() { m.conns = append(m.conns, conn) })
			go m.serve(&mockConn{Conn: conn})
		}
	}()
	t.Cleanup(m.stop)
	return m
}

func (m *medium) change(f func()) {
	m.Lock()
	defer m.Unlock()
	f()
}

func (m *medium) ran(opcode scsi.Opcode) (count int) {
	m.change(func() {
		for _, o := range m.opcodes {
			if o == opcode {
				count++
			}
		}
	})
	return count
}

func (m *mock) url() string { return "iscsi://" + m.listener.Addr().String() + "/" + m.name + "/0" }

func (m *mock) onCommand(hook func(*command) bool) { m.change(func() { m.commandHook = hook }) }

// onNext has a hook deal with the next so many commands that have an opcode.
func (m *mock) onNext(count int, opcode scsi.Opcode, hook func(*command)) {
	m.onCommand(func(c *command) bool {
		if count == 0 || c.cdb.Opcode() != opcode {
			return false
		}
		count--
		hook(c)
		return true
	})
}

func (m *mock) onPDU(hook func(*mockConn, iscsi.PDU) bool) { m.change(func() { m.pduHook = hook }) }

func (m *mock) stop() {
	m.listener.Close()
	m.change(func() {
		for _, conn := range m.conns {
			conn.Close()
		}
	})
}

func (m *mock) serve(c *mockConn) {
	defer c.Close()
	for {
		pdu := iscsi.PDU{Header: new(iscsi.Header)}
		if _, err := io.ReadFull(c, pdu.Header[:]); err != nil {
			return
		}
		padded := make([]byte, (pdu.DataLength()+3)&^3)
		if _, err := io.ReadFull(c, padded); err != nil {
			return
		}
		pdu.Data = padded[:pdu.DataLength()]
		c.sequence.ExpCmdSN = pdu.Get(iscsi.CmdSN)
		if !pdu.Immediate() {
			c.sequence.ExpCmdSN++
		}
		c.sequence.MaxCmdSN = c.sequence.ExpCmdSN + 7
		m.change(func() { m.handle(c, pdu) })
	}
}

func (c *mockConn) send(h iscsi.Header, data []byte) {
	c.sequence.Stamp(&h)
	h.SetDataLength(len(data))
	_, _ = c.Write(append(append(h[:], data...), make([]byte, -len(data)&3)...))
}

func reply(op iscsi.Opcode, to iscsi.PDU) iscsi.Header {
	h := iscsi.NewHeader(op, iscsi.Final, to.Get(iscsi.TaskTag))
	if op == iscsi.OpNOPIn || op == iscsi.OpTextResponse {
		h.Set(iscsi.TransferTag, iscsi.NoTag)
	}
	return h
}

func (c *mockConn) loginReply(to iscsi.PDU, flags iscsi.Flags, text ...iscsi.Pair) {
	c.send(iscsi.NewHeader(iscsi.OpLoginResponse, flags, to.Get(iscsi.TaskTag)), iscsi.Text(text).Bytes())
}

func pair(key, value string) iscsi.Pair { return iscsi.Pair{Key: key, Value: value} }

func (m *mock) handle(c *mockConn, pdu iscsi.PDU) {
	if m.pduHook != nil && m.pduHook(c, pdu) {
		return
	}
	switch pdu.Opcode() {
	case iscsi.OpLogin:
		if stage, _ := pdu.Stages(); stage == iscsi.SecurityStage {
			c.loginReply(pdu, pdu.Flags(), pair(iscsi.KeyAuthMethod, iscsi.ValueNone))
		} else { // All data then comes with its command.
			c.loginReply(pdu, pdu.Flags(), pair("FirstBurstLength", "262144"), pair("MaxRecvDataSegmentLength", "262144"))
		}
	case iscsi.OpNOPOut:
		if pdu.Get(iscsi.TaskTag) != iscsi.NoTag {
			c.send(reply(iscsi.OpNOPIn, pdu), nil)
		}
	case iscsi.OpLogout:
		c.send(reply(iscsi.OpLogoutResponse, pdu), nil)
	case iscsi.OpTaskRequest:
		c.send(reply(iscsi.OpTaskResponse, pdu), nil)
	case iscsi.OpCommand:
		if cmd := (&command{pdu, c, *pdu.CDB()}); m.commandHook == nil || !m.commandHook(cmd) {
			m.execute(cmd)
		}
	}
}

func (c *command) status(status scsi.Status, sense []byte) {
	h := reply(iscsi.OpResponse, c.PDU)
	h.SetStatus(byte(status))
	c.conn.send(h, append(binary.BigEndian.AppendUint16(nil, uint16(len(sense))), sense...))
}

func (c *command) fail(key scsi.SenseKey, code scsi.Code) {
	c.status(scsi.StatusCheckCondition, scsi.Sense{Key: key, Code: code}.Append(nil, scsi.FixedSense))
}

func (c *command) answer(data []byte) {
	h, expected := reply(iscsi.OpDataIn, c.PDU), int(c.Get(iscsi.ExpectedLength))
	h.Raise(iscsi.HasStatus)
	data = data[:min(len(data), expected)]
	if len(data) < expected {
		h.Raise(iscsi.Underflow)
		h.Set(iscsi.Residual, uint32(expected-len(data)))
	}
	c.conn.send(h, data)
}

func (m *mock) execute(c *command) {
	opcode := c.cdb.Opcode()
	lba, blocks := c.cdb.Extent()
	if m.group != m.active && opcode != scsi.OpInquiry && opcode != scsi.OpMaintenanceIn && opcode != scsi.OpMaintenanceOut {
		c.fail(scsi.KeyNotReady, scsi.CodePortInStandby)
		return
	}
	m.opcodes = append(m.opcodes, opcode)
	switch opcode {
	case scsi.OpTestUnitReady, scsi.OpSynchronizeCache10:
		c.status(scsi.StatusGood, nil)
	case scsi.OpInquiry:
		c.answer(m.inquiry(c.cdb))
	case scsi.OpReadCapacity10:
		c.answer(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(len(m.bytes)/512-1)), 512))
	case scsi.OpModeSense6:
		c.answer([]byte{6, 0, 0, 0, byte(scsi.ModeCaching), 1, 0x04})
	case scsi.OpRead10:
		c.answer(m.bytes[lba*512:][:blocks*512])
	case scsi.OpWrite10:
		copy(m.bytes[lba*512:], c.Data)
		c.status(scsi.StatusGood, nil)
	case scsi.OpMaintenanceIn:
		groups := []byte{0, 0, 0, 16, 2, 0, 0, 1, 0, 0, 0, 0, 2, 0, 0, 2, 0, 0, 0, 0}
		if m.active != 0 {
			groups[4+8*(m.active-1)] = 0
		}
		c.answer(groups)
	case scsi.OpMaintenanceOut:
		m.active = binary.BigEndian.Uint16(c.Data[6:])
		c.status(scsi.StatusGood, nil)
	default:
		c.fail(scsi.KeyIllegalRequest, scsi.CodeInvalidOpcode)
	}
}

func (m *mock) inquiry(cdb scsi.CDB) []byte {
	if cdb[1]&scsi.FlagEVPD == 0 {
		return append([]byte{5: 0x30 * byte(min(m.group, 1)), 7: 0}, "mock\x1b[2J"...)
	}
	page := m.pages[scsi.VPDPage(cdb[2])]
	switch scsi.VPDPage(cdb[2]) {
	case scsi.VPDSupportedPages:
		page = []byte{0x00, 0x80, 0x83, 0xb0, 0xb2}
	case scsi.VPDSerialNumber:
		page = []byte(m.serial)
	case scsi.VPDDeviceIdentification:
		page = []byte{1, 0x15, 0, 4, 0, 0, 0, byte(m.group)}
	}
	return append([]byte{0, cdb[2], 0, byte(len(page))}, page...)
}
