package lun

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/reactor"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/internal/ioq"
	"github.com/goiser/goiser/target/internal/volume"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	diskSize    = 64 << 20
	diskBlocks  = diskSize / 512
	targetName  = "iqn.2026-01.test:target"
	stale       = 0xee // fills buffers, as another session's data would
	testTimeout = 30 * time.Second
)

func newMemory(t testing.TB) *backend.Memory {
	m, err := backend.NewMemory(diskSize)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { m.Close() })
	return m
}

func newScheduler(t testing.TB) *ioq.Scheduler {
	s := ioq.NewScheduler(zap.NewNop())
	t.Cleanup(s.Close)
	return s
}

func queueOf(t testing.TB, b backend.Backend) *ioq.Queue {
	t.Helper()
	v, err := volume.Open(b, zap.NewNop())
	if err != nil {
		t.Fatal(err)
	}
	q := newScheduler(t).Open(v)
	t.Cleanup(func() { q.Close() })
	return q
}

// newDisk fills in what config leaves out.
func newDisk(t testing.TB, config Config) *Disk {
	t.Helper()
	if config.Queue == nil {
		config.Queue = queueOf(t, newMemory(t))
	}
	if config.Identity.Serial == "" {
		config.Identity = newIdentity()
	}
	d, err := Open(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(d.Close)
	return d
}

// host plays a transport with one session. It takes turns as a connection does, and so has a new
// goroutine carry on when the watchdog finds one blocked.
type host struct {
	*Nexus
	t        testing.TB
	woken    chan struct{}
	done     map[*Command]bool
	admitted map[*Command]bool // and not started
	// A goroutine takes a token from inline, runs the inline operations, and puts one in ran.
	inline, ran chan struct{}
	runner      *ioq.Runner
	lun         uint16
	// sawAborts says that Collect has reported aborts.
	sawAborts bool
}

// connect numbers the disks from LUN 0.
func connect(t testing.TB, name string, disks ...*Disk) *host {
	luns := map[uint16]*Disk{}
	for i, d := range disks {
		luns[uint16(i)] = d
	}
	return connectMap(t, name, luns)
}

func connectMap(t testing.TB, name string, luns map[uint16]*Disk) *host {
	h := &host{t: t, woken: make(chan struct{}, 1), done: map[*Command]bool{}, admitted: map[*Command]bool{}, inline: make(chan struct{}), ran: make(chan struct{})}
	h.Nexus = NewNexus(NexusConfig{
		InitiatorName: "iqn.2026-01.test:" + name, ISID: [6]byte{0x80, 5: 1}, TargetName: targetName, Disks: luns,
		Wake: func() {
			select {
			case h.woken <- struct{}{}:
			default:
			}
		},
	})
	h.runner = newScheduler(t).NewRunner(func() {
		go func() {
			h.ran <- struct{}{}
			h.runInline()
		}()
	})
	go h.runInline()
	t.Cleanup(func() {
		h.leave()
		close(h.inline)
	})
	return h
}

func (h *host) runInline() {
	for range h.inline {
		for ran := true; ran; {
			var takenOver bool
			ran, takenOver = h.runner.Run(h.Channel())
			if takenOver || h.runner.Turn() == reactor.TakenOver {
				return
			}
		}
		h.ran <- struct{}{}
	}
}

// turn runs and submits what has been started.
func (h *host) turn() {
	h.inline <- struct{}{}
	<-h.ran
	h.Channel().Submit()
}

// sleep returns true when there may be something to collect, and false at the timeout.
func (h *host) sleep(timeout <-chan time.Time) bool {
	if _, polled := h.runner.Interest(); polled {
		runtime.Gosched()
		return true
	}
	select {
	case <-h.woken:
		return true
	case <-timeout:
		return false
	}
}

// leave closes the nexus, and waits until all of its commands are back.
func (h *host) leave() {
	h.Close()
	for c := range h.admitted {
		h.Withdraw(c)
	}
	h.poll()
	for h.Channel().Busy() {
		h.sleep(nil)
		h.poll()
	}
}

func (h *host) Start(c *Command) (done bool) {
	delete(h.admitted, c)
	return h.Nexus.Start(c)
}

func (h *host) Withdraw(c *Command) {
	delete(h.admitted, c)
	h.Nexus.Withdraw(c)
}

func (h *host) command(cdb scsi.CDB, out []byte) *Command {
	c := &Command{LUN: scsi.EncodeLUN(h.lun), CDB: cdb, Attribute: scsi.TaskSimple, OfferedOut: len(out), Data: out}
	if out == nil {
		c.OfferedIn = MaxTransfer
	}
	return c
}

// admit admits a command, and gives it its buffer.
func (h *host) admit(c *Command) *Command {
	if h.Admit(c) {
		h.done[c] = true
	} else {
		h.admitted[c] = true
	}
	if c.Direction == scsi.DataIn {
		c.Data = bytes.Repeat([]byte{stale}, min(c.Length, MaxTransfer))
	}
	c.Data = c.Data[:min(len(c.Data), c.Length)]
	return c
}

func (h *host) start(c *Command) *Command {
	if !h.done[c] && h.Start(c) {
		h.done[c] = true
	}
	h.turn()
	return c
}

func (h *host) send(cdb scsi.CDB, out []byte) *Command { return h.start(h.admit(h.command(cdb, out))) }

// poll takes turns until one finds nothing done.
func (h *host) poll() {
	for more := true; more; {
		h.turn()
		done, aborts := h.Collect()
		h.sawAborts = h.sawAborts || aborts
		for _, c := range done {
			h.done[c] = true
		}
		more = aborts || len(done) > 0
	}
}

func (h *host) wait(c *Command) *Command {
	h.poll()
	for !h.done[c] {
		if !h.sleep(time.After(testTimeout)) {
			panic(fmt.Sprintf("% x never came back", c.CDB))
		}
		h.poll()
	}
	delete(h.done, c)
	return c
}

// pending checks that a command is still not done after a moment.
func (h *host) pending(c *Command) {
	h.t.Helper()
	time.Sleep(10 * time.Millisecond)
	h.poll()
	if h.done[c] {
		h.t.Fatalf("% x is done too soon: %s", c.CDB, outcome(c))
	}
}

func (h *host) do(cdb scsi.CDB, out []byte) *Command { return h.wait(h.send(cdb, out)) }

// manage returns the function's command, to wait for.
func (h *host) manage(f Function) *Command {
	c := h.command(scsi.CDB{}, nil)
	done, exists := h.Manage(c, f)
	if !exists {
		h.t.Fatal("no such LUN")
	}
	h.done[c] = done
	return c
}

// Outcomes are a status, or the numbers of the sense key, ASC and ASCQ.
const (
	good         = "GOOD"
	conflict     = "RESERVATION CONFLICT"
	aborted      = "TASK ABORTED"
	silent       = "silent"
	badOpcode    = "5/2000"
	outOfRange   = "5/2100"
	invalidCDB   = "5/2400"
	invalidList  = "5/2600"
	badLength    = "5/1a00"
	miscompared  = "e/1d00"
	noSuchLUN    = "5/2500"
	wasReset     = "6/2903"
	wasPreempted = "6/2a05"
	wasReleased  = "6/2a04"
)

func senseOf(c *Command) scsi.Sense {
	sense, _ := scsi.ParseSense(c.AppendSense(nil))
	return sense
}

func outcome(c *Command) string {
	switch {
	case c.Silent:
		return silent
	case c.Status != scsi.StatusCheckCondition:
		return c.Status.String()
	}
	return fmt.Sprintf("%x/%04x", byte(senseOf(c).Key), uint16(senseOf(c).Code))
}

func (h *host) ends(c *Command, want string) *Command {
	h.t.Helper()
	if got := outcome(h.wait(c)); got != want {
		h.t.Fatalf("% x: got %s, want %s", c.CDB, got, want)
	}
	return c
}

func (h *host) want(want string, cdb scsi.CDB, out []byte) *Command {
	h.t.Helper()
	return h.ends(h.send(cdb, out), want)
}

// get returns the data of a command that must succeed.
func (h *host) get(cdb scsi.CDB) []byte {
	h.t.Helper()
	c := h.want(good, cdb, nil)
	return c.Data[:c.Length]
}

func (h *host) replies(cdb scsi.CDB, want string) {
	h.t.Helper()
	if got := h.get(cdb); !bytes.Equal(got, unhex("%s", want)) {
		h.t.Errorf("% x:\n got %x\nwant %x", cdb, got, unhex("%s", want))
	}
}

// holds checks the blocks from lba on; each is full of one of the given bytes.
func (h *host) holds(lba uint64, fills ...byte) {
	h.t.Helper()
	if !bytes.Equal(h.get(scsi.Read(lba, uint32(len(fills)))), filled(fills...)) {
		h.t.Fatalf("the blocks from %d on do not hold %v", lba, fills)
	}
}

func (h *host) put(lba uint64, fills ...byte) {
	h.t.Helper()
	h.want(good, scsi.Write(lba, uint32(len(fills)), false), filled(fills...))
}

// filled returns a block of each byte.
func filled(fills ...byte) (b []byte) {
	for _, fill := range fills {
		b = append(b, bytes.Repeat([]byte{fill}, 512)...)
	}
	return b
}

func unhex(format string, args ...any) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(fmt.Sprintf(format, args...), " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

func cdb(format string, args ...any) (c scsi.CDB) {
	copy(c[:], unhex(format, args...))
	return c
}

// hookedBackend is a backend with no optional interfaces, whose calls ask a hook first.
type hookedBackend struct {
	backend.Backend
	hook func(call string, offset int64) error
}

func (b hookedBackend) ReadAt(p []byte, offset int64) (int, error) {
	if err := b.hook("read", offset); err != nil {
		return 0, err
	}
	return b.Backend.ReadAt(p, offset)
}

func (b hookedBackend) WriteAt(p []byte, offset int64) (int, error) {
	if err := b.hook("write", offset); err != nil {
		return 0, err
	}
	return b.Backend.WriteAt(p, offset)
}

func (b hookedBackend) Sync() error { return b.hook("sync", 0) }

func plain(b backend.Backend) hookedBackend {
	return hookedBackend{b, func(string, int64) error { return nil }}
}

// uncached has no call run inline, so a test knows how many calls its backend can have at once.
type uncached struct{ backend.Backend }

func (uncached) Properties() backend.Properties { return backend.Properties{Uncached: true} }

// stall holds up the calls of one kind until it ends.
type stall struct {
	arrivals chan int64
	over     chan struct{}
	end      func()
}

// stalledDisk returns a disk that stalls. The test must defer the stall's end.
func stalledDisk(t *testing.T, stalled string) (*Disk, *stall) {
	b, s := stalledBackend(t, stalled)
	return newDisk(t, Config{Queue: queueOf(t, b)}), s
}

func stalledBackend(t *testing.T, stalled string) (backend.Backend, *stall) {
	s := &stall{arrivals: make(chan int64, 1000), over: make(chan struct{})}
	s.end = sync.OnceFunc(func() { close(s.over) })
	return uncached{hookedBackend{newMemory(t), func(call string, offset int64) error {
		if call == stalled {
			s.arrivals <- offset
			<-s.over
		}
		return nil
	}}}, s
}

// await waits until so many more calls have stalled.
func (s *stall) await(calls int) {
	for range calls {
		select {
		case <-s.arrivals:
		case <-time.After(testTimeout):
			panic("too few calls reached the backend")
		}
	}
}
