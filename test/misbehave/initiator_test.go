package misbehave

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
	"github.com/goiser/goiser/test/internal/tap"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/iwarp"
)

// forge returns a server that is our target on TCP, but for the PDUs that change replaces.
func forge(t *testing.T, change func(h iscsi.Header, data []byte) []byte) *rig.Server {
	s := rig.ServeStateless(t, rig.Disks(rig.Memory(t, diskSize)))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	rig.Check(t, err)
	honest := s.Address
	s.Address = listener.Addr().String()
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	t.Cleanup(func() { listener.Close() })
	running.Go(func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			far, err := net.Dial("tcp", honest)
			if err != nil {
				t.Error(err)
				return
			}
			conn := near
			running.Go(func() {
				defer far.Close()
				_, _ = io.Copy(far, conn)
			})
			running.Go(func() { relay(conn, far, change) })
		}
	})
	return s
}

func relay(to, from net.Conn, change func(iscsi.Header, []byte) []byte) {
	defer to.Close()
	for {
		var h iscsi.Header
		if _, err := io.ReadFull(from, h[:]); err != nil {
			return
		}
		data := make([]byte, (h.DataLength()+3)&^3)
		if _, err := io.ReadFull(from, data); err != nil {
			return
		}
		_, _ = to.Write(change(h, data[:h.DataLength()])) // The other direction ends both.
	}
}

func encode(h iscsi.Header, data []byte) []byte { return new(rig.Peer).Encode(h, data) }

// victim is our initiator. Its buffer lies between two secrets.
type victim struct {
	*initiator.Queue
	t      *testing.T
	log    *rig.Output
	buffer []byte
}

func newVictim(t *testing.T, url string) *victim {
	logger, log := rig.Logger(t, "initiator")
	q, err := initiator.OpenQueue(t.Context(), url, 3*transfer, initiator.Options{InitiatorName: rig.InitiatorName, Logger: logger})
	rig.Check(t, err)
	t.Cleanup(func() { q.Close() })
	copy(q.Memory(), secrets())
	copy(q.Memory()[2*transfer:], secrets())
	return &victim{Queue: q, t: t, log: log, buffer: q.Memory()[transfer : 2*transfer]}
}

func run(ctx context.Context, q *initiator.Queue, request initiator.Request) error {
	for q.Submit(&request); ; {
		if finished, err := q.Wait(ctx); err != nil {
			return err
		} else if len(finished) > 0 {
			return request.Err
		}
	}
}

// roundTrip writes and reads back, and checks that the secrets are neither changed nor on the disk.
func (v *victim) roundTrip(seed uint64) {
	v.t.Helper()
	ctx, cancel := context.WithTimeout(v.t.Context(), rig.Timeout)
	defer cancel()
	want := rig.Random(seed, transfer)
	copy(v.buffer, want)
	rig.Check(v.t, run(ctx, v.Queue, initiator.Request{Op: initiator.OpWrite, Data: v.buffer}))
	clear(v.buffer)
	rig.Check(v.t, run(ctx, v.Queue, initiator.Request{Op: initiator.OpRead, Data: v.buffer}))
	rig.Same(v.t, "the initiator's memory", v.Memory()[:3*transfer], slices.Concat(secrets(), want, secrets()))
}

// expectRecovery checks that one offence cost one connection, and no request.
func (v *victim) expectRecovery(reason string) {
	v.t.Helper()
	v.roundTrip(2)
	v.roundTrip(3)
	if n := v.Stats().Reconnects; n != 1 || !strings.Contains(v.log.String(), reason) {
		v.t.Errorf("%d reconnects, want one for %q", n, reason)
	}
}

func TestTargetOffencesOnTCP(t *testing.T) {
	t.Parallel()
	type change func(iscsi.Header, []byte) []byte
	field := func(field iscsi.Field, by uint32) change {
		return func(h iscsi.Header, data []byte) []byte { return encode(with(h, field, h.Get(field)+by), data) }
	}
	becomes := func(op iscsi.Opcode) change {
		return func(h iscsi.Header, _ []byte) []byte {
			h[0], h[1] = byte(op), byte(iscsi.Final)
			return encode(h, nil)
		}
	}
	for name, c := range map[string]struct {
		op     iscsi.Opcode
		reason string
		change change
	}{
		"DataInOffset":   {iscsi.OpDataIn, "for offset", field(iscsi.BufferOffset, 1<<32-block)},
		"DataInNumber":   {iscsi.OpDataIn, "Data-In 1", field(iscsi.DataSN, 1)},
		"DataInStaleTag": {iscsi.OpDataIn, "no read in flight", field(iscsi.TaskTag, 1<<32-1<<12)},
		"DataInOverrun": {iscsi.OpDataIn, "bytes of 524288", func(h iscsi.Header, data []byte) []byte {
			second := with(with(h, iscsi.DataSN, 1), iscsi.BufferOffset, uint32(len(data)))
			third := with(with(h, iscsi.DataSN, 2), iscsi.BufferOffset, transfer)
			return slices.Concat(encode(h, data), encode(second, data), encode(third, filled(block)))
		}},
		"HugeSegment":     {iscsi.OpDataIn, "over the limit", func(h iscsi.Header, _ []byte) []byte { return encode(h, filled(transfer)) }},
		"GoodWithoutRead": {iscsi.OpDataIn, "were transferred", becomes(iscsi.OpResponse)},
		"R2TForARead":     {iscsi.OpDataIn, "no write in flight", becomes(iscsi.OpR2T)},

		"R2TPastTheEnd":    {iscsi.OpR2T, "R2T for", field(iscsi.DesiredLength, block)},
		"R2TOffset":        {iscsi.OpR2T, "R2T for", field(iscsi.BufferOffset, 1<<32-transfer)},
		"R2TTag":           {iscsi.OpR2T, "no write in flight", field(iscsi.TaskTag, 1)},
		"GoodWithoutWrite": {iscsi.OpR2T, "were transferred", becomes(iscsi.OpResponse)},
		"DataInForAWrite":  {iscsi.OpR2T, "no read in flight", becomes(iscsi.OpDataIn)},

		"StatusTag":        {iscsi.OpResponse, "no command in flight", field(iscsi.TaskTag, 4000)},
		"StatusTwice":      {iscsi.OpResponse, "no command in flight", func(h iscsi.Header, _ []byte) []byte { return bytes.Repeat(h[:], 2) }},
		"InitiatorsOpcode": {iscsi.OpResponse, "no target does", becomes(iscsi.OpCommand)},
		"LoginResponse":    {iscsi.OpResponse, "answers no request", becomes(iscsi.OpLoginResponse)},
		"TaskResponse":     {iscsi.OpResponse, "protocol error", becomes(iscsi.OpTaskResponse)},
		"Reject":           {iscsi.OpResponse, "rejected", becomes(iscsi.OpReject)},
	} {
		t.Run(name, func(t *testing.T) {
			var armed atomic.Bool
			v := newVictim(t, forge(t, func(h iscsi.Header, data []byte) []byte {
				if h.Opcode() == c.op && armed.Swap(false) {
					return c.change(h, data)
				}
				return encode(h, data)
			}).URL("iscsi", 0))
			v.roundTrip(1)
			armed.Store(true)
			v.expectRecovery(c.reason)
		})
	}
}

// posted is what the target posts for a command's data and status. Only one of write and read is set.
type posted struct {
	write *verbs.Write
	read  *verbs.Read
	send  *verbs.Send // With write only.
	// earlier is where the previous RDMA Write went.
	earlier verbs.Remote
}

func TestTargetOffencesOnISER(t *testing.T) {
	t.Parallel()
	const onWrite, onRead = true, false
	for name, c := range map[string]struct {
		rdmaWrite bool
		reason    string
		change    func(posted)
	}{
		"WritePastTheEnd":     {onWrite, "out of bounds", func(p posted) { p.write.To.Address++ }},
		"WriteBeforeTheStart": {onWrite, "out of bounds", func(p posted) { p.write.To.Address -= block }},
		"WriteWithStaleKey":   {onWrite, "an invalid key", func(p posted) { p.write.To = p.earlier }},
		"WriteWithNextKey":    {onWrite, "an invalid key", func(p posted) { p.write.To.Key = p.write.To.Key.Next() }},
		"WriteWithRegionKey":  {onWrite, "does not allow", func(p posted) { p.write.To.Key = 1<<30 | 1<<20 | 1 }},
		"ReadPastTheEnd":      {onRead, "out of bounds", func(p posted) { p.read.From.Address += block }},
		"ReadBeforeTheStart":  {onRead, "out of bounds", func(p posted) { p.read.From.Address -= transfer }},
		"ReadWithStaleKey":    {onRead, "an invalid key", func(p posted) { p.read.From = p.earlier }},
		"InvalidateStaleKey":  {onWrite, "cannot be invalidated", func(p posted) { p.send.Invalidate = p.earlier.Key }},
		"InvalidateForAnother": {onWrite, "not its command's", func(p posted) {
			p.send.Head.Bytes[iserHeaderSize+iscsi.TaskTag+3]++
		}},
		"InvalidateWithAPing": {onWrite, "not its command's", func(p posted) { p.send.Head.Bytes[iserHeaderSize] = byte(iscsi.OpNOPIn) }},
		"DataIn":              {onWrite, "does not use", func(p posted) { p.send.Head.Bytes[iserHeaderSize] = byte(iscsi.OpDataIn) }},
		"ShortMessage":        {onWrite, "not an iSER control", func(p posted) { p.send.Head.Bytes = p.send.Head.Bytes[:iserHeaderSize] }},
		"MissingData":         {onWrite, "declares", func(p posted) { p.send.Head.Bytes[iserHeaderSize+6] = 1 }},
	} {
		t.Run(name, func(t *testing.T) {
			var armed atomic.Bool
			var earlier atomic.Pointer[verbs.Remote]
			config := rig.Disks(rig.Memory(t, diskSize))
			config.Portals = []target.Portal{{Address: "127.0.0.1:0", Transports: []target.Transport{target.ISER}, Provider: tap.Provider{
				Provider: iwarp.New(iwarp.Options{}),
				Posting: func(requests []verbs.Request) {
					var p posted
					for _, request := range requests {
						switch r := request.(type) {
						case *verbs.Write:
							p.write = r
						case *verbs.Read:
							p.read = r
						case *verbs.Send:
							p.send = r
						}
					}
					if (c.rdmaWrite && p.write != nil || !c.rdmaWrite && p.read != nil) && armed.Swap(false) {
						p.earlier = *earlier.Load()
						c.change(p)
					} else if p.write != nil {
						earlier.Store(new(p.write.To))
					}
				},
			}}}
			v := newVictim(t, rig.Serve(t, config).URL("iser+tcp", 0))
			v.roundTrip(1)
			armed.Store(true)
			v.expectRecovery(c.reason)
		})
	}
}

// FuzzAnswers damages the target's answers, from the login on. Whatever the initiator makes of them,
// it must come to an end, and stay within the buffer.
func FuzzAnswers(f *testing.F) {
	for seed := range uint64(16) {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, seed uint64) {
		var mu sync.Mutex
		random := rand.New(rand.NewPCG(seed, 0))
		url := forge(t, func(h iscsi.Header, data []byte) []byte {
			mu.Lock()
			defer mu.Unlock()
			extreme := []byte{0, 1, 0x7f, 0x80, 0xff, byte(random.Uint32())}[random.IntN(6)]
			switch n := random.IntN(24); {
			case n == 0:
				h[random.IntN(int(iscsi.DataSN))] = extreme // Short of a login's status, which could redirect.
			case n == 1 && h.Opcode() == iscsi.OpDataIn:
				keep := random.IntN(len(data) + 1)
				h.Raise(iscsi.Underflow)
				h, data = with(h, iscsi.Residual, h.Get(iscsi.Residual)+uint32(len(data)-keep)), data[:keep]
			case n < 8 && len(data) > 0 && h.Opcode() != iscsi.OpLoginResponse, n == 8 && len(data) > 0:
				data[random.IntN(min(len(data), 1+random.IntN(64)))] = extreme
			}
			return encode(h, data)
		}).URL("iscsi", 0)

		const brief = 10 * time.Millisecond
		ctx, cancel := context.WithTimeout(t.Context(), rig.Timeout)
		defer cancel()
		q, err := initiator.OpenQueue(ctx, url, 2*transfer, initiator.Options{
			InitiatorName: rig.InitiatorName, FailAfter: brief, FenceAfter: brief, PingInterval: brief, CommandTimeout: brief, LoginTimeout: 4 * brief,
		})
		if err == nil {
			defer q.Close()
			for op := range initiator.OpCommand {
				_ = run(ctx, q, initiator.Request{Op: op, Data: q.Memory()[:transfer], Length: 64 << 10}) // It may well fail.
				if ctx.Err() != nil || !isZero(q.Memory()[transfer:]) {
					t.Fatalf("operation %d hangs, or went past its buffer", op)
				}
			}
		}
		rig.Check(t, ctx.Err())
	})
}
