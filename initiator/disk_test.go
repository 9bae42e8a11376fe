package initiator_test

import (
	"bytes"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/iwarp"
)

// exercise compares a seeded history of operations of any size and alignment with a model.
func exercise(t *testing.T, disk *initiator.Disk, steps int) {
	model, source, generator := make([]byte, diskSize), random(1, 3<<20), rand.New(rand.NewPCG(1, 2))
	for range steps {
		length := generator.IntN([]int{600, 20 << 10, 200 << 10, 2 << 20}[generator.IntN(4)])
		offset := generator.IntN(diskSize - length)
		switch part := model[offset : offset+length]; generator.IntN(5) {
		case 0:
			clear(part)
			check(t, disk.WriteZeroes(t.Context(), int64(offset), int64(length)))
		case 1, 2:
			copy(part, source[generator.IntN(1<<20):])
			check(t, write(disk, part, int64(offset)))
		default:
			wantBytes(t, disk, part, int64(offset))
		}
	}
	check(t, disk.Sync(t.Context()))
	wantBytes(t, disk, model, 0)
}

func TestDiskAgreesWithAModel(t *testing.T) {
	tiny := iwarp.New(iwarp.Options{Limits: func(l *verbs.Limits) { l.MaxRequests, l.MaxTransfer, l.MaxSpans = 20, 16<<10, 1 }})
	for name, c := range map[string]struct {
		scheme    initiator.Transport
		arguments string
		blockSize int
		options   initiator.Options
	}{
		"tcp":           {scheme: initiator.TCP},
		"digests":       {scheme: initiator.TCP, arguments: "?header_digest=crc32c&data_digest=crc32c", blockSize: 4096},
		"sessions":      {scheme: initiator.TCP, options: initiator.Options{Sessions: 3, Depth: 1}},
		"window":        {scheme: initiator.ISERTCP},
		"per-command":   {scheme: initiator.ISERTCP, blockSize: 4096, options: initiator.Options{Registration: regpool.PerCommand}},
		"static":        {scheme: initiator.ISERTCP, options: initiator.Options{Registration: regpool.Static}},
		"a tiny device": {scheme: initiator.ISERTCP, options: initiator.Options{Provider: tiny}},
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, oneDisk(target.Disk{LUN: 300, Backend: memory(t), BlockSize: c.blockSize}))
			disk := dial(t, s.url(c.scheme)+c.arguments, c.options)
			exercise(t, disk, 40)
			info, digests := disk.Info(), c.arguments != ""
			if info.HeaderDigest != digests || info.DataDigest != digests || info.RemoteInvalidation != (c.scheme == initiator.ISERTCP && c.options.Registration == "") {
				t.Errorf("info is %+v", info)
			}
			if c.options.Provider != nil && (info.MaxTransfer != 16<<10 || info.Depth > 4) {
				t.Errorf("a tiny device got transfers of %d and a depth of %d", info.MaxTransfer, info.Depth)
			}
			if stats := disk.Stats(); stats != (initiator.Stats{}) {
				t.Errorf("a healthy disk needed recovery: %+v", stats)
			}
		})
	}
}

func TestWritersShareBlocks(t *testing.T) {
	const writers, piece, rounds = 16, 100, 8
	disk := dial(t, serveMemory(t).url(initiator.TCP), initiator.Options{})
	want := random(2, writers*piece*rounds)
	var group sync.WaitGroup
	for w := range writers {
		group.Go(func() {
			for at := w * piece; at < len(want); at += writers * piece {
				if err := write(disk, want[at:at+piece], int64(at)); err != nil {
					t.Error(err)
				}
			}
			if _, err := disk.ReadAt(make([]byte, 1<<20), 0); err != nil {
				t.Error(err)
			}
		})
	}
	group.Wait()
	wantBytes(t, disk, want, 0)
}

func TestEdgesOfTheDisk(t *testing.T) {
	disk := dial(t, serveMemory(t).url(initiator.TCP), initiator.Options{})
	for offset, want := range map[int64]int{diskSize - 3: 3, diskSize: 0, math.MaxInt64: 0} {
		if n, err := disk.ReadAt(make([]byte, 10), offset); n != want || !errors.Is(err, io.EOF) {
			t.Errorf("a read at %d gave %d, %v", offset, n, err)
		}
	}
	for _, offset := range []int64{-1, diskSize - 3, math.MaxInt64} {
		wantError(t, write(disk, []byte("too long"), offset), initiator.ErrOutOfRange, "stay within")
	}
	wantBytes(t, disk, make([]byte, 3), diskSize-3)
}

func TestDiscardFreesOnlyWholeBlocks(t *testing.T) {
	backing := memory(t)
	disk := dial(t, serve(t, oneDisk(target.Disk{Backend: backing})).url(initiator.ISERTCP), initiator.Options{})
	data := random(3, 1<<20)
	check(t, write(disk, data, 0))
	check(t, disk.Discard(t.Context(), 100, 1<<19))
	wantBytes(t, disk, data[:512], 0)
	wantBytes(t, disk, data[1<<19:], 1<<19)
	if allocated, _, _ := backing.Allocation(1 << 18); allocated {
		t.Error("the space was not freed")
	}
}

func TestReadOnlyDisk(t *testing.T) {
	disk := dial(t, serve(t, oneDisk(target.Disk{Backend: memory(t), ReadOnly: true})).url(initiator.TCP), initiator.Options{})
	wantError(t, write(disk, make([]byte, 512), 0), initiator.ErrReadOnly, "writable")
	if !disk.Info().ReadOnly {
		t.Error("Info does not say read-only")
	}
}

func TestDo(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme initiator.Transport) {
		disk := dial(t, serveMemory(t).url(scheme), initiator.Options{})
		cdb, answer := scsi.InquiryVPD(scsi.VPDSerialNumber, 255), make([]byte, 255)
		n, err := disk.Do(t.Context(), initiator.Command{CDB: cdb[:6], In: answer})
		if err != nil || string(answer[4:n]) != disk.Info().Serial {
			t.Errorf("got %q, %v", answer[:n], err)
		}
		cdb = scsi.CompareAndWrite(0, 1)
		_, err = disk.Do(t.Context(), initiator.Command{CDB: cdb[:], Out: bytes.Repeat([]byte{1}, 1024)})
		if e, ok := errors.AsType[*initiator.SCSIError](err); !ok || e.Key != scsi.KeyMiscompare || e.Code != scsi.CodeMiscompare || len(e.Sense) == 0 {
			t.Errorf("got %v, want a miscompare", err)
		}
		_, err = disk.Do(t.Context(), initiator.Command{CDB: cdb[:], In: answer, Out: answer})
		wantError(t, err, nil, "both ways")
	})
}

func TestResets(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme initiator.Transport) {
		disk := dial(t, serveMemory(t).url(scheme), initiator.Options{})
		for _, scope := range []initiator.ResetScope{initiator.AbortTaskSet, initiator.ClearTaskSet, initiator.ResetLUN, initiator.ResetTargetWarm} {
			data := random(byte(scope), 1<<20)
			writing := background(func() error { return write(disk, data, 0) })
			check(t, disk.Reset(t.Context(), scope))
			check(t, <-writing)
			wantBytes(t, disk, data, 0)
		}
		check(t, disk.Reset(t.Context(), initiator.ResetTargetCold))
		roundTrip(t, disk, 1)
	})
}

func TestCloseEndsWaitingCalls(t *testing.T) {
	s := serveMemory(t)
	disk := dial(t, s.url(initiator.TCP), initiator.Options{FailAfter: initiator.Forever})
	check(t, s.Close())
	var calls []<-chan error
	for range 8 {
		calls = append(calls, background(func() error { return write(disk, make([]byte, 1<<20), 0) }))
	}
	eventually(t, "the path is down", func() bool { return disk.Paths()[0].State == initiator.PathConnecting })
	check(t, disk.Close())
	for _, call := range calls {
		wantError(t, <-call, initiator.ErrClosed, "")
	}
	wantError(t, disk.Sync(t.Context()), initiator.ErrClosed, "")
	wantError(t, disk.Reservations().Register(t.Context(), 1, false), initiator.ErrClosed, "")
}

func TestIOAllocatesNothing(t *testing.T) {
	eachTransport(t, func(t *testing.T, scheme initiator.Transport) {
		s, options := serveMemory(t), initiator.Options{Timestamps: true, PingInterval: time.Hour}
		disk, queue, buffer := dial(t, s.url(scheme), options), open(t, s.url(scheme), options), make([]byte, 64<<10)
		requests := []*initiator.Request{
			{Op: initiator.OpWrite, Data: queue.Memory()[:64<<10]}, {Op: initiator.OpRead, Data: queue.Memory()[64<<10:][:4096]},
		}
		for name, pair := range map[string]func() error{
			"queue": func() error { return run(t, queue, requests...) },
			"disk": func() error {
				_, err := disk.ReadAt(buffer[:4096], 0)
				return errors.Join(err, write(disk, buffer, 0))
			},
		} {
			// The runtime allocates now and then for itself, so one clean run is the proof.
			eventually(t, "1,000 I/Os on a "+name+" allocate nothing", func() bool {
				return testing.AllocsPerRun(1, func() {
					for range 500 {
						check(t, pair())
					}
				}) == 0
			})
		}
	})
}
