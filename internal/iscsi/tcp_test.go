package iscsi_test

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/iscsi/movertest"
	"github.com/goiser/goiser/internal/socket/sockettest"
)

func join(t *testing.T, wishes map[iscsi.Key]int) *movertest.Pair {
	near, far := sockettest.Pair(t)
	buffers := arena.New(make([]byte, 4*movertest.MemorySize), 0)
	return movertest.Join(t, iscsi.NewTCPInitiator(near, 32), iscsi.NewTCPTarget(far, 32, buffers),
		make([]byte, movertest.MemorySize), func(w *iscsi.Wishes) {
			for key, value := range wishes {
				w[key] = value
			}
		})
}

func TestTCPTransfers(t *testing.T) {
	for name, wishes := range map[string]map[iscsi.Key]int{
		"Default":      nil,
		"Digests":      {iscsi.HeaderDigest: iscsi.Yes, iscsi.DataDigest: iscsi.Yes},
		"AllSolicited": {iscsi.ImmediateData: iscsi.No, iscsi.InitialR2T: iscsi.Yes},
		"DataOut":      {iscsi.ImmediateData: iscsi.No, iscsi.MaxRecvDataSegmentLength: 4096},
		"OddSizes":     {iscsi.DataDigest: iscsi.Yes, iscsi.MaxRecvDataSegmentLength: 513, iscsi.FirstBurstLength: 1111, iscsi.MaxBurstLength: 7777},
	} {
		t.Run(name, func(t *testing.T) { join(t, wishes).Transfers() })
	}
}

func TestTCPNoAllocation(t *testing.T) {
	join(t, map[iscsi.Key]int{iscsi.HeaderDigest: iscsi.Yes, iscsi.DataDigest: iscsi.Yes, iscsi.FirstBurstLength: 8192}).NoAllocation()
}

// recorder is the layer above either datamover. It has one transfer in progress, which must stay
// within its buffer, and notes all events.
type recorder struct {
	iscsi.Mover
	events []string
}

func (r *recorder) Received(slot iscsi.Slot, pdu iscsi.PDU) error {
	r.events = append(r.events, fmt.Sprintf("%x %x %x", *pdu.Header, pdu.AHS, pdu.Data))
	if slot != iscsi.NoSlot {
		r.Release(slot)
	}
	return nil
}

func (r *recorder) Released(iscsi.Slot)     {}
func (r *recorder) DataLost(iscsi.Slot)     { r.events = append(r.events, "lost") }
func (r *recorder) DataReceived(iscsi.Slot) { r.events = append(r.events, "data") }

const (
	asTarget = 1 << iota
	writing
	digested

	fuzzTransfer = 16
)

// feed gives a datamover the stream in pieces, and returns its events, its buffer and how it ended.
func feed(t *testing.T, mode byte, stream []byte, piece int) []string {
	conn, peer := sockettest.Pair(t)
	params := iscsi.Params{InitialR2T: true, MaxSend: 512, MaxReceive: 512, MaxBurst: 512}
	params.HeaderDigest, params.DataDigest = mode&digested != 0, mode&digested != 0
	r, memory := new(recorder), make([]byte, 2*fuzzTransfer)
	var err error
	if mode&asTarget != 0 {
		target := iscsi.NewTCPTarget(conn, 4, nil)
		r.Mover, err = target, target.Enable(&params)
		target.Attach(r, new(iscsi.Sequence))
		slot, _ := target.Reserve(iscsi.OpCommand)
		target.Release(slot) // As if a command had come and gone, which makes its table entry.
		_, _ = target.Flush()
		slot, _ = target.Reserve(iscsi.OpCommand)
		target.GetData(slot, memory[:fuzzTransfer], 0)
	} else {
		initiator := iscsi.NewTCPInitiator(conn, 4)
		r.Mover, err = initiator, initiator.Enable(&params)
		initiator.Attach(r)
		slot, _ := initiator.Reserve(iscsi.OpCommand)
		h := iscsi.NewHeader(iscsi.OpCommand, []iscsi.Flags{0: iscsi.Reads, writing: iscsi.Writes}[mode&writing], 0)
		err = errors.Join(err, initiator.SendCommand(slot, &h, memory[:fuzzTransfer]))
	}
	for err == nil {
		n := min(piece, len(stream))
		peer.Lend(stream[:n])
		if n == 0 {
			_ = unix.Shutdown(peer.FD(), unix.SHUT_WR)
		}
		stream, err = stream[n:], peer.Flush()
		if err == nil {
			_, err = r.Poll()
		}
		if err == nil {
			_, err = r.Flush()
		}
	}
	if !errors.Is(err, io.EOF) && !errors.As(err, new(iscsi.ProtocolError)) || slices.Max(memory[fuzzTransfer:]) != 0 {
		t.Fatalf("ended with %v and the memory %x", err, memory)
	}
	return append(r.events, fmt.Sprintf("%x", memory), err.Error())
}

func wire(op iscsi.Opcode, flags iscsi.Flags, fields map[iscsi.Field]uint32, data string) []byte {
	h := iscsi.NewHeader(op, flags, 0)
	for field, value := range fields {
		h.Set(field, value)
	}
	h.SetDataLength(len(data))
	return slices.Concat(h[:], []byte(data), make([]byte, -len(data)&3))
}

// FuzzPDUs checks that any stream has the same effect however TCP cuts it up.
func FuzzPDUs(f *testing.F) {
	const data = "0123456789abcdef"
	type fields = map[iscsi.Field]uint32
	ping := wire(iscsi.OpNOPOut, iscsi.Final, nil, "hello")
	f.Add(byte(asTarget), byte(0), slices.Concat(ping, wire(iscsi.OpDataOut, iscsi.Final, fields{iscsi.TransferTag: iscsi.Slot(0).Tag(1)}, data), ping))
	f.Add(byte(asTarget), byte(6), wire(iscsi.OpDataOut, iscsi.Final, fields{iscsi.TransferTag: iscsi.Slot(0).Tag(1)}, data+"!"))
	f.Add(byte(asTarget|digested), byte(47), slices.Concat(ping, ping))
	f.Add(byte(0), byte(2), slices.Concat(wire(iscsi.OpDataIn, 0, nil, data[:5]),
		wire(iscsi.OpDataIn, iscsi.Final|iscsi.HasStatus, fields{iscsi.DataSN: 1, iscsi.BufferOffset: 5}, data[5:])))
	f.Add(byte(writing), byte(9), slices.Concat(wire(iscsi.OpR2T, iscsi.Final, fields{iscsi.DesiredLength: 16}, ""), wire(iscsi.OpResponse, iscsi.Final, nil, "")))
	f.Fuzz(func(t *testing.T, mode, piece byte, stream []byte) {
		stream = stream[:min(len(stream), 4096)]
		if whole, cut := feed(t, mode, stream, len(stream)), feed(t, mode, stream, int(piece)+1); !slices.Equal(whole, cut) {
			t.Errorf("whole: %q\nin pieces: %q", whole, cut)
		}
	})
}
