// Package stalls tests that a disk whose storage stalls or fails harms no other, also while reloads
// and other hosts cross its path.
//
// No test here measures time. A stall lasts until the test ends it, so whatever wrongly waits for
// one waits for ever.
package stalls

import (
	"bytes"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	block = 512
	page  = 4096
	mib   = 1 << 20
)

func login(t testing.TB, address, name string) *rig.Peer {
	t.Helper()
	p := rig.Connect(t, address)
	p.Login("iqn.2026-01.test:"+name, rig.TargetName)
	return p
}

func pageOf(fill byte) []byte { return bytes.Repeat([]byte{fill}, page) }

func writeCDB(number int) scsi.CDB { return scsi.Write(uint64(number*page/block), page/block, false) }

func readCDB(number int) scsi.CDB { return scsi.Read(uint64(number*page/block), page/block) }

// postWrite sends the write of a page, and does not wait for its answer.
func postWrite(p *rig.Peer, lun uint16, number int, fill byte) {
	p.Send(p.Command(lun, writeCDB(number), iscsi.Writes, page), pageOf(fill))
}

func want(t testing.TB, what string, reply rig.Reply, status scsi.Status) rig.Reply {
	t.Helper()
	if reply.Status != status {
		t.Fatalf("%s: got %v (%v), want %v", what, reply.Status, reply.Sense, status)
	}
	return reply
}

func good(t testing.TB, what string, reply rig.Reply) rig.Reply {
	t.Helper()
	return want(t, what, reply, scsi.StatusGood)
}

func holds(t testing.TB, p *rig.Peer, lun uint16, number int, fill byte) {
	t.Helper()
	rig.Same(t, "the page", good(t, "a read", p.Do(lun, readCDB(number), page, nil)).Data, pageOf(fill))
}

// works writes, flushes and reads a LUN.
func works(t testing.TB, p *rig.Peer, lun uint16) {
	t.Helper()
	p.Attentions(lun)
	fill := byte(p.CmdSN)
	good(t, "a write", p.Do(lun, writeCDB(0), 0, pageOf(fill)))
	good(t, "a flush", p.Do(lun, scsi.SynchronizeCache(), 0, nil))
	holds(t, p, lun, 0, fill)
}

// unanswered checks that the target has taken in all that was sent, and has answered none of it.
func unanswered(p *rig.Peer) {
	ping := p.Request(iscsi.OpNOPOut, iscsi.Final, true)
	ping.Set(iscsi.TransferTag, iscsi.NoTag)
	p.Send(ping, nil)
	p.Expect(iscsi.OpNOPIn)
}

// with returns the server's configuration, with a change to a copy of its disks.
func with(s *rig.Server, change func([]target.Disk) []target.Disk) target.Config {
	next := s.Config
	next.Targets = slices.Clone(next.Targets)
	next.Targets[0].Disks = change(slices.Clone(next.Targets[0].Disks))
	return next
}

func withSerial(s *rig.Server, more ...target.Disk) target.Config {
	return with(s, func(disks []target.Disk) []target.Disk {
		disks[0].Serial = "another"
		return append(disks, more...)
	})
}

// background runs a call, and returns a function that waits for it to succeed.
func background(t *testing.T, call func() error) (await func()) {
	var result atomic.Pointer[error]
	go func() { result.Store(new(call())) }()
	return func() {
		t.Helper()
		rig.Eventually(t, "a call returns", func() bool { return result.Load() != nil })
		rig.Check(t, *result.Load())
	}
}

func startReload(t *testing.T, s *rig.Server, config target.Config) (await func()) {
	return background(t, func() error {
		_, err := s.Reload(config)
		return err
	})
}

// trap holds the first call that passes it once it is armed.
type trap struct {
	armed, sprung atomic.Bool
	opened        chan struct{}
	open          func()
}

func newTrap() *trap {
	p := &trap{opened: make(chan struct{})}
	p.open = sync.OnceFunc(func() { close(p.opened) })
	return p
}

func (p *trap) pass() {
	if p.armed.Swap(false) {
		p.sprung.Store(true)
		<-p.opened
	}
}

// catch arms the trap, and returns when an action has led a call into it.
func (p *trap) catch(t *testing.T, action func()) {
	t.Helper()
	t.Cleanup(p.open)
	p.armed.Store(true)
	action()
	rig.Eventually(t, "a call reaches the backend", p.sprung.Load)
}

// trapped is a backend with a trap in WriteAt and one in Size.
type trapped struct {
	backend.Backend
	write, size *trap
}

func newTrapped(t *testing.T) *trapped { return &trapped{rig.Memory(t, mib), newTrap(), newTrap()} }

func (b *trapped) WriteAt(p []byte, off int64) (int, error) {
	b.write.pass()
	return b.Backend.WriteAt(p, off)
}

func (b *trapped) Size() int64 {
	b.size.pass()
	return b.Backend.Size()
}

func openFile(t *testing.T, path string, options backend.FileOptions) *backend.File {
	t.Helper()
	file, err := backend.OpenFile(path, options)
	rig.Check(t, err)
	t.Cleanup(func() { file.Close() })
	return file
}
