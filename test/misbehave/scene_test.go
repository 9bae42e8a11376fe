// Package misbehave has peers that break the protocol towards our target and our initiator, and
// checks the limits that the target states. Everything runs on loopback.
package misbehave

import (
	"bytes"
	"net"
	"testing"

	"go.uber.org/goleak"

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

// scene is a target with two disks. An offender gets the empty one. Bystanders keep a secret on the
// other, which has passed through the buffers that all sessions share.
type scene struct {
	*rig.Server
	t          *testing.T
	bystanders []*rig.Peer
	heard      bytes.Buffer // All that offenders have received.
}

func newScene(t *testing.T, portals ...target.Portal) *scene {
	config := rig.Disks(rig.Memory(t, diskSize))
	config.Targets = append(config.Targets, target.Target{Name: otherTarget, Disks: []target.Disk{{Backend: rig.Memory(t, diskSize)}}})
	config.Portals = append([]target.Portal{{Address: "127.0.0.1:0"}}, portals...)
	s := &scene{Server: rig.Serve(t, config), t: t}
	for _, transport := range transports() {
		p := connect(t, transport, s.Address)
		login(p, otherTarget)
		expectGood(t, p.Do(0, scsi.Write(0, transfer/block, false), 0, stage(p, secrets())))
		s.bystanders = append(s.bystanders, p)
	}
	return s
}

func secrets() []byte { return bytes.Repeat([]byte(secret), transfer/len(secret)) }

func transports() []iscsi.Transport { return []iscsi.Transport{iscsi.TCP, iscsi.ISERTCP} }

func connect(t *testing.T, transport iscsi.Transport, address string) *rig.Peer {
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

// overheard copies what a connection receives.
type overheard struct {
	net.Conn
	to *bytes.Buffer
}

func (o overheard) Read(p []byte) (int, error) {
	n, err := o.Conn.Read(p)
	o.to.Write(p[:n])
	return n, err
}

// offender connects a peer, none of whose input may hold the secret.
func (s *scene) offender(transport iscsi.Transport) *rig.Peer {
	p := connect(s.t, transport, s.Address)
	if c, ok := p.Conn.(*iserConn); ok {
		c.heard = &s.heard
	} else {
		p.Conn = overheard{p.Conn, &s.heard}
	}
	return p
}

// unharmed checks, once the offenders are gone, that all they held is free and that they have neither
// seen nor changed what is not theirs. It returns the start of their disk.
func (s *scene) unharmed() []byte {
	s.t.Helper()
	rig.Eventually(s.t, "only the bystanders are left, and hold no buffers", func() bool {
		status := s.Status()
		return status.Connections == len(s.bystanders) && status.BuffersLent == 0
	})
	for _, p := range s.bystanders {
		rig.Same(s.t, "the bystanders' disk", read(s.t, p, transfer), secrets())
	}
	disk := make([]byte, 2*transfer)
	_, err := s.Config.Targets[0].Disks[0].Backend.ReadAt(disk, 0)
	rig.Check(s.t, err)
	if bytes.Contains(disk, []byte(secret)) || bytes.Contains(s.heard.Bytes(), []byte(secret)) {
		s.t.Error("the offender got at the secret")
	}
	return disk
}
