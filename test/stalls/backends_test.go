package stalls

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/internal/uring"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

func awaitHealth(t testing.TB, status func() target.Status, lun int, health target.Health, reason string) {
	t.Helper()
	rig.Eventually(t, "the disk is "+string(health)+" for the reason "+strconv.Quote(reason), func() bool {
		d := status().Disks[lun]
		return d.Health == health && d.Ready == (health == target.HealthReady) && strings.Contains(d.Reason, reason)
	})
}

// panicky has every way to be called, and panics in one of them once it is armed.
type panicky struct {
	backend.Backend
	in    string
	armed atomic.Bool
}

func (p *panicky) call(name string) {
	if name == p.in && p.armed.Load() {
		panic("a bug in " + name)
	}
}

func (p *panicky) TryReadAt([]byte, int64) bool { p.call("TryReadAt"); return false }
func (p *panicky) Start(*backend.Transfer) bool { p.call("Start"); return false }
func (p *panicky) Sync() error                  { p.call("Sync"); return nil }
func (p *panicky) Check() error                 { p.call("Check"); return nil }

func (p *panicky) ReadAt(b []byte, off int64) (int, error) {
	p.call("ReadAt")
	return p.Backend.ReadAt(b, off)
}

func (p *panicky) WriteAt(b []byte, off int64) (int, error) {
	p.call("WriteAt")
	return p.Backend.WriteAt(b, off)
}

func TestPanicFailsItsDiskAlone(t *testing.T) {
	for _, in := range []string{"TryReadAt", "Start", "ReadAt", "WriteAt", "Sync", "Check"} {
		t.Run(in, func(t *testing.T) {
			disk := &panicky{Backend: rig.Memory(t, mib), in: in}
			s := rig.ServeStateless(t, rig.Disks(disk, rig.Memory(t, mib)))
			p := login(t, s.Address, "host")
			works(t, p, 0)
			disk.armed.Store(true)
			rig.Eventually(t, "the disk fails its commands", func() bool {
				p.Do(0, writeCDB(0), 0, pageOf(1))
				p.Do(0, scsi.SynchronizeCache(), 0, nil)
				return p.Do(0, readCDB(0), page, nil).Status == scsi.StatusCheckCondition
			})
			awaitHealth(t, s.Status, 0, target.HealthFailed, "a bug in "+in)
			disk.armed.Store(false)
			want(t, "a later write", p.Do(0, writeCDB(0), 0, pageOf(1)), scsi.StatusCheckCondition)
			works(t, p, 1)
		})
	}
}

// remote is an asynchronous backend whose transfers the test ends.
type remote struct {
	backend.Backend
	started chan *backend.Transfer
	syncs   atomic.Int32
}

func newRemote(t *testing.T) *remote {
	return &remote{Backend: rig.Memory(t, mib), started: make(chan *backend.Transfer, 1)}
}

func (r *remote) Start(t *backend.Transfer) bool {
	r.started <- t
	return true
}

func (r *remote) Sync() error {
	r.syncs.Add(1)
	return nil
}

func (r *remote) move(t *backend.Transfer) {
	move := r.ReadAt
	if t.Write {
		move = r.WriteAt
	}
	_, err := move(t.Data, t.Offset)
	t.Complete(err)
}

// next sends a command until the backend is offered its transfer. It is not offered one after an offer has taken
// so long that the watchdog disabled inline calls, as any can on a busy machine.
func (r *remote) next(t *testing.T, s *rig.Server, p *rig.Peer, send func()) (transfer *backend.Transfer) {
	t.Helper()
	answered := func() (n uint64) {
		for _, traffic := range s.Status().Traffic {
			n += traffic.Commands
		}
		return n
	}
	for {
		before := answered()
		send()
		rig.Eventually(t, "the command is started or answered", func() bool { return len(r.started) > 0 || answered() > before })
		if len(r.started) > 0 {
			return <-r.started
		}
		p.Finish(nil)
	}
}

func TestAsynchronousTransfers(t *testing.T) {
	disk := newRemote(t)
	s := rig.ServeStateless(t, rig.Disks(disk))
	p := login(t, s.Address, "host")
	failure := func(t *backend.Transfer) { t.Complete(errors.New("a blocking call must repeat this")) }
	for i, end := range []func(*backend.Transfer){disk.move, failure} {
		fill := byte(i + 1)
		write := disk.next(t, s, p, func() { postWrite(p, 0, 3, fill) })
		unanswered(p)
		end(write)
		good(t, "the write", p.Finish(nil))
		end(disk.next(t, s, p, func() { p.Send(p.Command(0, readCDB(3), iscsi.Reads, page), nil) }))
		rig.Same(t, "the page", good(t, "the read", p.Finish(nil)).Data, pageOf(fill))
	}

	read := disk.next(t, s, p, func() { p.Send(p.Command(0, readCDB(3), iscsi.Reads, page), nil) })
	p.Conn.Close()
	rig.Eventually(t, "the session is gone", func() bool { return len(s.Status().Sessions) == 0 })
	if lent := s.Status().BuffersLent; lent != page {
		t.Errorf("%d bytes are on loan while the backend has a page", lent)
	}
	disk.move(read)
	rig.Eventually(t, "the buffer is back", func() bool { return s.Status().BuffersLent == 0 })
}

func TestWriteThatRacesTheCacheBeingTurnedOffIsFlushed(t *testing.T) {
	disk := newRemote(t)
	s := rig.ServeStateless(t, rig.Disks(disk))
	writer, other := login(t, s.Address, "writer"), login(t, s.Address, "other")
	write := disk.next(t, s, writer, func() { postWrite(writer, 0, 0, 1) })

	const header, cachingLength, pageFormat = 4, 0x12, 0x10
	list := make([]byte, header+2+cachingLength)
	list[header], list[header+1] = byte(scsi.ModeCaching), cachingLength
	good(t, "MODE SELECT", other.Do(0, scsi.CDB{0: byte(scsi.OpModeSelect6), 1: pageFormat, 4: byte(len(list))}, 0, list))
	before := disk.syncs.Load()
	disk.move(write)
	good(t, "the write", writer.Finish(nil))
	if write.Durable || disk.syncs.Load() == before {
		t.Error("the write was acknowledged from a cache that is off")
	}
}

// breakRings puts /dev/null in the place of this process's rings, and reports whether it has any.
func breakRings(t *testing.T) (found bool) {
	null, err := os.Open(os.DevNull)
	rig.Check(t, err)
	defer null.Close()
	descriptors, _ := filepath.Glob("/proc/self/fd/*")
	for _, path := range descriptors {
		if name, _ := os.Readlink(path); name == "anon_inode:[io_uring]" {
			fd, _ := strconv.Atoi(filepath.Base(path))
			rig.Check(t, unix.Dup3(int(null.Fd()), fd, unix.O_CLOEXEC))
			found = true
		}
	}
	return found
}

func TestRingErrorFailsItsDiskAlone(t *testing.T) {
	probe, err := uring.New(1, uring.AnyThread)
	if err != nil {
		t.Skip(err)
	}
	probe.Close()
	direct := openFile(t, rig.FileIn(t, rig.NewFilesystem(t, "xfs").Dir, "disk", mib), backend.FileOptions{Direct: true})
	s := rig.ServeStateless(t, rig.Disks(direct, rig.Memory(t, mib)))
	p := login(t, s.Address, "host")
	rig.Eventually(t, "the disk fails its commands", func() bool {
		failed := p.Do(0, readCDB(0), page, nil).Status != scsi.StatusGood
		return failed || breakRings(t) && p.Do(0, readCDB(0), page, nil).Status != scsi.StatusGood
	})
	awaitHealth(t, s.Status, 0, target.HealthFailed, "io_uring")
	works(t, p, 1)
}
