// Package misbehave has peers that break the protocol towards our target and our initiator, and
// checks the limits that the target states. Everything runs on loopback.
package misbehave

import (
	"bytes"
	"net"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	otherTarget = "iqn.2026-01.test.lab:other"
	diskSize    = 4 << 20
	block       = 512
	// transfer is too long to be sent unasked, on any transport.
	transfer = 512 << 10
	secret   = "a secret"
)

// fixture is a target with two disks. The misbehaving initiator, or offender, gets the empty one. Well-behaved
// bystanders keep a secret on the other, and that secret has passed through the buffers that all sessions share.
type fixture struct {
	*rig.Server
	t          testing.TB
	bystanders []*initiator.Disk
	transcript bytes.Buffer // All that offenders have received.
	offered    [][]byte     // The memory that they have opened to the target.
}

func newFixture(t *testing.T, portals ...target.Portal) *fixture {
	config := rig.Disks(rig.Memory(t, diskSize))
	config.Portals = append([]target.Portal{{Address: "127.0.0.1:0"}}, portals...)
	return startFixture(t, config)
}

// startFixture adds the bystanders' target to a configuration, and a bystander on each transport.
func startFixture(t testing.TB, config target.Config) *fixture {
	config.Targets = append(config.Targets, target.Target{Name: otherTarget, Disks: []target.Disk{{Backend: rig.Memory(t, diskSize)}}})
	s := &fixture{Server: rig.ServeStateless(t, config), t: t}
	for _, transport := range transports() {
		bystander := rig.Dial(t, string(transport)+"://"+s.Address+"/"+otherTarget+"/0", initiator.Options{})
		_, err := bystander.WriteAt(secrets(), 0)
		rig.Check(t, err)
		s.bystanders = append(s.bystanders, bystander)
	}
	return s
}

var secrets = sync.OnceValue(func() []byte { return bytes.Repeat([]byte(secret), transfer/len(secret)) })

func isZero(data []byte) bool { return bytes.Count(data, []byte{0}) == len(data) }

func transports() []iscsi.Transport { return []iscsi.Transport{iscsi.TCP, iscsi.ISERTCP} }

func connect(t testing.TB, transport iscsi.Transport, address string) *rig.Peer {
	p := rig.Connect(t, address)
	if transport != iscsi.TCP {
		p.Conn.Close()
		p.Conn = dialISER(t, address)
	}
	return p
}

// login clears the unit attentions too. Its keys allow unsolicited Data-Out unless others are given.
func login(p *rig.Peer, name string, keys ...string) {
	if keys == nil {
		keys = []string{"InitialR2T=No", "ImmediateData=No", "FirstBurstLength=4096"}
	}
	p.Login(rig.InitiatorName, name, append(keys, "RDMAExtensions=Yes")...)
	p.Attentions(0)
}

// stage puts a write's data where the target will fetch it.
func stage(p *rig.Peer, data []byte) []byte {
	if c, ok := p.Conn.(*iserConn); ok {
		copy(c.data, data)
	}
	return data
}

func read(t *testing.T, p *rig.Peer, size int) []byte {
	t.Helper()
	reply := p.Do(0, scsi.Read(0, uint32(size/block)), size, nil)
	expectGood(t, reply)
	if c, ok := p.Conn.(*iserConn); ok {
		return c.data[:size]
	}
	return reply.Data
}

func expectGood(t *testing.T, reply rig.Reply) {
	t.Helper()
	if reply.Status != scsi.StatusGood {
		t.Fatalf("got %v, %v", reply.Status, reply.Sense)
	}
}

// recordingConn copies what a connection receives.
type recordingConn struct {
	net.Conn
	to *bytes.Buffer
}

func (o recordingConn) Read(p []byte) (int, error) {
	n, err := o.Conn.Read(p)
	o.to.Write(p[:n])
	return n, err
}

// offender connects a peer, none of whose input may hold the secret.
func (s *fixture) offender(transport iscsi.Transport) *rig.Peer {
	p := connect(s.t, transport, s.Address)
	if c, ok := p.Conn.(*iserConn); ok {
		c.transcript, s.offered = &s.transcript, append(s.offered, c.data)
	} else {
		p.Conn = recordingConn{p.Conn, &s.transcript}
	}
	return p
}

// unharmed checks, once the offenders are gone, that all they held is free and that they have neither
// seen nor changed what is not theirs. It returns the start of their disk.
func (s *fixture) unharmed() []byte {
	s.t.Helper()
	rig.Eventually(s.t, "only the bystanders are left, and hold no buffers", func() bool {
		status := s.Status()
		return status.Connections == len(s.bystanders) && status.BuffersLent == 0
	})
	disk := make([]byte, 2*transfer)
	for _, bystander := range s.bystanders {
		clear(disk[:transfer])
		_, err := bystander.ReadAt(disk[:transfer], 0)
		rig.Check(s.t, err)
		rig.Same(s.t, "the bystanders' disk", disk[:transfer], secrets())
		if bystander.Stats().Reconnects != 0 {
			s.t.Error("a bystander lost its connection")
		}
	}
	_, err := s.Config.Targets[0].Disks[0].Backend.ReadAt(disk, 0)
	rig.Check(s.t, err)
	for _, seen := range append(s.offered, disk, s.transcript.Bytes()) {
		if bytes.Contains(seen, []byte(secret)) {
			s.t.Error("the offender got at the secret")
		}
	}
	return disk
}
