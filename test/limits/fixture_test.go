// Package limits tests limits on IOPS and bandwidth, and the ways to see who uses a server.
//
// A slow machine only ever makes commands later. So these tests check that a limit is not exceeded, and
// leave the exact rates to the simulated clock of package throttle.
package limits

import (
	"slices"
	"testing"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	block      = 512
	mib        = 1 << 20
	firstBurst = 64 << 10
	window     = 128
)

// blockingLimit is a limit under which one block takes far longer than any test.
func blockingLimit() target.Limit { return target.Limit{Bandwidth: 1} }

// fixture is a server with the hosts a and b. Each has the disk "vm" as LUN 0, and "other" as LUN 1.
type fixture struct {
	*rig.Server
	t  *testing.T
	vm backend.Backend
}

func newFixture(t *testing.T) *fixture {
	s := &fixture{t: t, vm: rig.Memory(t, 64*mib)}
	other := rig.Memory(t, 64*mib)
	s.Server = rig.ServeStateless(t, target.Config{Targets: []target.Target{{Name: rig.TargetName, Exports: true}}})
	s.limitDisk(target.Limit{})
	rig.Check(t, s.SetDisk(t.Context(), target.Disk{Name: "other", Backend: other}))
	for _, host := range []string{"a", "b"} {
		s.limitHost(host, target.Limit{})
		for lun, disk := range []string{"vm", "other"} {
			rig.Check(t, s.Export(t.Context(), target.Export{Host: host, Disk: disk, LUN: uint16(lun)}))
		}
	}
	return s
}

func (s *fixture) limitDisk(limit target.Limit) {
	s.t.Helper()
	rig.Check(s.t, s.SetDisk(s.t.Context(), target.Disk{Name: "vm", Backend: s.vm, Limit: limit}))
}

func (s *fixture) limitHost(name string, limit target.Limit) {
	s.t.Helper()
	rig.Check(s.t, s.SetHost(s.t.Context(), target.Host{Name: name, Initiators: []string{"iqn." + name, "iqn." + name + "2"}, Limit: limit}))
}

func (s *fixture) contents(length int) []byte {
	data := make([]byte, length)
	_, err := s.vm.ReadAt(data, 0)
	rig.Check(s.t, err)
	return data
}

func hostIn(t *testing.T, status target.Status, name string) target.HostStatus {
	t.Helper()
	i := slices.IndexFunc(status.Hosts, func(h target.HostStatus) bool { return h.Name == name })
	if i < 0 {
		t.Fatalf("there is no host %q in %+v", name, status.Hosts)
	}
	return status.Hosts[i]
}

// peer sends commands without waiting for their answers.
type peer struct {
	*rig.Peer
	t *testing.T
}

func login(t *testing.T, address, initiator string) peer {
	t.Helper()
	p := rig.Connect(t, address)
	p.Login(initiator, rig.TargetName, "InitialR2T=No", "ImmediateData=Yes", "FirstBurstLength=65536", "MaxBurstLength=1048576",
		"MaxRecvDataSegmentLength=262144")
	return peer{p, t}
}

func (p peer) startRead(lun uint16, length int) iscsi.Header {
	h := p.Command(lun, scsi.Read(0, uint32(length/block)), iscsi.Reads, length)
	p.Send(h, nil)
	return h
}

// startWrite sends all its data unasked: half with the command, and half in a Data-Out.
func (p peer) startWrite(lun uint16, data []byte) iscsi.Header {
	h := p.Command(lun, scsi.Write(0, uint32(len(data)/block), false), iscsi.Writes, len(data))
	h[1] &^= byte(iscsi.Final)
	p.Send(h, data[:len(data)/2])
	rest := iscsi.NewDataOut(h.LUN(), h.Get(iscsi.TaskTag), iscsi.NoTag, 0)
	rest.Raise(iscsi.Final)
	rest.Set(iscsi.BufferOffset, uint32(len(data)/2))
	p.Send(rest, data[len(data)/2:])
	return h
}

// expectSilence shows that the target has taken in what was sent, and has answered none of it.
func (p peer) expectSilence() {
	p.t.Helper()
	for range 2 { // The first ping may be answered in the same turn as a command, and ahead of it.
		p.Send(p.Request(iscsi.OpNOPOut, iscsi.Final, true), nil)
		p.Expect(iscsi.OpNOPIn)
	}
}

func (p peer) expect(status scsi.Status, commands int) {
	p.t.Helper()
	for range commands {
		if reply := p.Finish(nil); reply.Status != status {
			p.t.Fatalf("a command got %v, %v; want %v", reply.Status, reply.Sense, status)
		}
	}
}

func (p peer) read(lun uint16) {
	p.t.Helper()
	p.startRead(lun, block)
	p.expect(scsi.StatusGood, 1)
}

// manage performs a task management function on the LUN of a command.
func (p peer) manage(function iscsi.TaskFunction, victim iscsi.Header) {
	p.t.Helper()
	h := p.Request(iscsi.OpTaskRequest, iscsi.Final|iscsi.Flags(function), true)
	h.SetLUN(victim.LUN())
	h.Set(iscsi.ReferencedTag, victim.Get(iscsi.TaskTag))
	h.Set(iscsi.RefCmdSN, victim.Get(iscsi.CmdSN))
	p.Send(h, nil)
	if response := p.Expect(iscsi.OpTaskResponse).Response(); response != iscsi.TaskComplete {
		p.t.Fatalf("the function %d got the response %d", function, response)
	}
}
