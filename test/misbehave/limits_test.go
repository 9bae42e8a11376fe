package misbehave

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/test/internal/rig"
	"github.com/goiser/goiser/verbs"
)

// The limits as the documentation states them.
const (
	loginText    = 64 << 10
	loginRounds  = 32
	loginTime    = 15 * time.Second
	logins       = 256
	sessions     = 4096
	window       = 128
	maxTransfer  = 1 << 20
	tcpBuffers   = 96 << 20
	logBurst     = 20
	residentSize = 200 << 20
)

func continuedLogin(p *rig.Peer) iscsi.Header {
	h := p.Request(iscsi.OpLogin, iscsi.StageFlags(iscsi.OperationalStage, iscsi.OperationalStage)|iscsi.Continue, true)
	*h.ISID() = p.ISID
	return h
}

func TestLoginSizeAndRounds(t *testing.T) {
	for _, transport := range transports() {
		for reason, c := range map[string]struct{ size, allowed int }{
			"65536 bytes": {iscsi.LoginSegment, loginText / iscsi.LoginSegment},
			"32 requests": {1, loginRounds},
		} {
			t.Run(string(transport)+"/"+reason, func(t *testing.T) {
				s := newFixture(t)
				p := s.offender(transport)
				for round := range c.allowed + 1 {
					p.Send(continuedLogin(p), filled(c.size))
					if status := p.Expect(iscsi.OpLoginResponse).LoginStatus(); (status == iscsi.LoginOK) != (round < c.allowed) {
						t.Fatalf("request %d got %v", round+1, status)
					}
				}
				s.expectEnd(t, p, reason)
			})
		}
	}
}

func TestLoginTime(t *testing.T) {
	t.Parallel()
	s, began := newFixture(t), time.Now()
	silent, halfHeader, halfMPA, onISER := s.offender(iscsi.TCP), s.offender(iscsi.TCP), s.offender(iscsi.TCP), s.offender(iscsi.ISERTCP)
	_, _ = halfHeader.Conn.Write([]byte{0x43})
	_, _ = halfMPA.Conn.Write([]byte("MPA ID"))
	for _, p := range []*rig.Peer{silent, halfHeader, halfMPA, onISER} {
		p.ExpectClose()
		if time.Since(began) < loginTime {
			t.Errorf("ended after only %v", time.Since(began))
		}
	}
	rig.Eventually(t, "all four are logged", func() bool { return strings.Count(s.Log.String(), "no login within 15s") == 4 })
}

func TestIdlersCannotKeepOthersOut(t *testing.T) {
	t.Parallel()
	s := rig.Serve(t, rig.Disks(rig.Memory(t, diskSize)))
	for range logins + 50 {
		rig.Connect(t, s.Address)
	}
	rig.Eventually(t, "the idlers are ended", func() bool {
		if n := s.Status().Connections; n > logins {
			t.Fatalf("%d connections wait to log in", n)
		}
		return strings.Contains(s.Log.String(), "256 connections were waiting")
	})
	login(rig.Connect(t, s.Address), rig.TargetName)
}

func TestSlowLoginsAreSparedWhileOthersSucceed(t *testing.T) {
	t.Parallel()
	const busyLoginTimeout = 2 * time.Second
	s := rig.Serve(t, rig.Disks(rig.Memory(t, diskSize)))
	var slow []*rig.Peer
	for range logins {
		slow = append(slow, rig.Connect(t, s.Address))
	}
	// Each place that a login frees is taken at once, and more newcomers wait.
	longest, last := time.Duration(0), time.Now()
	for _, p := range slow[:12] {
		rig.Connect(t, s.Address)
		rig.Connect(t, s.Address)
		time.Sleep(busyLoginTimeout / 8)
		if strings.Contains(s.Log.String(), "connections were waiting") {
			if max(longest, time.Since(last)) < busyLoginTimeout { // Or else this machine made too long a pause.
				t.Error("a login was ended as slow")
			}
			return
		}
		began := time.Now()
		login(p, rig.TargetName)
		longest, last = max(longest, time.Since(last)), began
	}
}

func TestLogRate(t *testing.T) {
	s, began := rig.Serve(t, rig.Disks(rig.Memory(t, diskSize))), time.Now()
	const attempts = 500
	for range attempts {
		p := rig.Connect(t, s.Address)
		p.Step(iscsi.SecurityStage, iscsi.FullFeature, "InitiatorName=a\nb")
		p.Conn.Close()
	}
	rig.Eventually(t, "every refusal is counted", func() bool { return s.Status().LoginFailures["initiator error"] == attempts })
	log, allowed := s.Log.String(), logBurst*int(1+time.Since(began)/time.Second)
	if n := strings.Count(log, "login refused"); n == 0 || n > allowed || strings.Contains(log, "a\nb") {
		t.Errorf("%d lines where %d are allowed, or a peer's text broke a line", n, allowed)
	}
}

// The target has its own process, so that each side's descriptors have a limit of their own.
func TestSessions(t *testing.T) {
	t.Parallel()
	server, address := serveProcess(t)
	var last *rig.Peer
	for range sessions {
		last = rig.Connect(t, address)
		last.Login(rig.InitiatorName, rig.TargetName)
	}
	response, _ := rig.Connect(t, address).Step(iscsi.OperationalStage, iscsi.FullFeature, "InitiatorName="+rig.InitiatorName, "TargetName="+rig.TargetName)
	if response.LoginStatus() != iscsi.LoginNoResources {
		t.Errorf("one session too many got %v", response.LoginStatus())
	}
	successor := rig.Connect(t, address)
	successor.ISID = last.ISID
	login(successor, rig.TargetName)
	expectSmall(t, server)
}

// A READ or WRITE may be far longer than Block Limits says, and runs in one buffer.
func TestTransferLength(t *testing.T) {
	const longest = 256 << 20
	pattern := rig.Random(1, 3*maxTransfer+7*block)
	for _, transport := range transports() {
		s := startFixture(t, rig.Disks(rig.Memory(t, longest+maxTransfer)))
		p := s.offender(transport)
		if c, ok := p.Conn.(*iserConn); ok {
			c.data = make([]byte, longest)
			c.offer = verbs.Remote{Key: c.register(c.data).RemoteKey(), Address: verbs.Address(c.data)}
		}
		login(p, rig.TargetName, "MaxRecvDataSegmentLength=262144")
		expectGood(t, p.Do(0, scsi.Write(0, uint32(len(pattern)/block), true), 0, stage(p, pattern)))
		stage(p, make([]byte, len(pattern)))
		rig.Same(t, "what was read back", read(t, p, len(pattern)), pattern)

		p.Send(p.Command(0, scsi.Read(0, longest/block), iscsi.Reads, longest), nil)
		for pdu := p.Receive(); !pdu.AdvancesStatSN() || pdu.Status() != 0; pdu = p.Receive() {
			if lent := s.Status().BuffersLent; pdu.AdvancesStatSN() || lent > 4*maxTransfer {
				t.Fatalf("%s: the longest read got %x, with %d bytes lent", transport, pdu.Header[:], lent)
			}
		}

		const blocks = longest/block + 1
		p.Send(p.Command(0, scsi.Write(0, blocks, false), iscsi.Writes, blocks*block), nil)
		for _, reply := range []rig.Reply{p.Finish(nil), p.Do(0, scsi.Read(0, blocks), blocks*block, nil)} {
			if reply.Sense.Code != scsi.CodeInvalidFieldInCDB {
				t.Errorf("%s: got %v, %v", transport, reply.Status, reply.Sense)
			}
		}
	}
}

func TestImmediateCommands(t *testing.T) {
	s := newFixture(t)
	p := s.offender(iscsi.TCP)
	login(p, rig.TargetName)
	for _, want := range append(slices.Repeat([]iscsi.Opcode{iscsi.OpR2T}, iscsi.SpareSlots-1), iscsi.OpReject) {
		h := writeCommand(p, block)
		h.SetImmediate()
		p.Send(h, nil)
		p.Expect(want)
	}
	p.Conn.Close()
	s.unharmed()
}

// flood writes without reading, for as long as the target takes it.
func flood(p *rig.Peer, times int, pdu func() []byte) {
	_ = p.Conn.(*net.TCPConn).SetReadBuffer(4096)
	for range times {
		_ = p.Conn.SetWriteDeadline(time.Now().Add(50 * time.Millisecond))
		if _, err := p.Conn.Write(pdu()); err != nil {
			return
		}
	}
}

// requestWithoutReading asks for a window of the longest reads, and takes none.
func requestWithoutReading(t *testing.T, address string) *rig.Peer {
	p := rig.Connect(t, address)
	login(p, rig.TargetName)
	for range window {
		p.Send(p.Command(0, scsi.Read(0, maxTransfer/block), iscsi.Reads, maxTransfer), nil)
	}
	return p
}

func TestHoardersHoldUpOnlyTheirOwnDisk(t *testing.T) {
	s := newFixture(t)
	var hoarders []*rig.Peer
	for range 16 {
		hoarders = append(hoarders, requestWithoutReading(t, s.Address))
	}
	rig.Eventually(t, "the disk has its share of the buffers", func() bool { return s.Status().BuffersLent == tcpBuffers/2 })
	patient := s.offender(iscsi.TCP)
	login(patient, rig.TargetName)
	patient.Send(readCommand(patient), nil)
	_, err := s.bystanders[0].ReadAt(make([]byte, transfer), 0)
	rig.Check(t, err)
	for _, p := range hoarders {
		p.Conn.Close()
	}
	expectGood(t, patient.Finish(nil))
	patient.Conn.Close()
	s.unharmed()
}

const hugeDisk = 1 << 30

func serveProcess(t *testing.T) (*rig.Process, string) {
	address := rig.FreeAddress(t)
	return rig.ServeProcess(t, "--listen", address, "--iqn", rig.TargetName, rig.File(t, hugeDisk)), address
}

func expectSmall(t *testing.T, server *rig.Process) {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", server.PID()))
	rig.Check(t, err)
	peak, err := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+) kB`).FindSubmatch(status)[1]))
	rig.Check(t, err)
	t.Logf("the target's peak was %d MiB", peak>>10)
	if peak<<10 > residentSize {
		t.Errorf("that is over %d MiB", residentSize>>20)
	}
}

func TestMemoryStaysBounded(t *testing.T) {
	t.Parallel()
	server, address := serveProcess(t)
	for _, transport := range transports() {
		p := connect(t, transport, address)
		login(p, rig.TargetName)
		if reply := p.Do(0, scsi.Read(0, hugeDisk/block), hugeDisk, nil); reply.Status != scsi.StatusCheckCondition {
			t.Errorf("%s: a read of the whole disk got %v", transport, reply.Status)
		}
	}
	for range 24 {
		p := rig.Connect(t, address)
		login(p, rig.TargetName, "MaxRecvDataSegmentLength=262144")
		flood(p, 2*window, func() []byte { return p.Encode(p.Request(iscsi.OpNOPOut, iscsi.Final, true), filled(64<<10)) })
	}
	for range 16 {
		requestWithoutReading(t, address)
	}
	for i := range 2 * logins {
		// The first half are refused. The second stay, each with all the text that is allowed.
		p := rig.Connect(t, address)
		wire := p.Encode(continuedLogin(p), filled(iscsi.LoginSegment))
		if i < logins {
			_, _ = p.Conn.Write(bytes.Repeat(wire, 64))
			p.ExpectClose()
		} else {
			_, _ = p.Conn.Write(bytes.Repeat(wire, loginText/iscsi.LoginSegment))
			p.Expect(iscsi.OpLoginResponse)
		}
	}
	p := rig.Connect(t, address)
	p.Login(rig.InitiatorName, rig.TargetName)
	expectSmall(t, server)
}
