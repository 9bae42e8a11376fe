package test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

// step is a command, and what the model says of it.
type step struct {
	cdb       scsi.CDB
	out, in   []byte
	want      scsi.Code
	offending uint64 // For a miscompare of COMPARE AND WRITE, the first byte that differs.
}

// model is a disk as plain bytes. It makes up each command as it applies it.
type model struct {
	*rand.Rand
	bytes []byte
}

func cdb16(op scsi.Opcode, flags byte, lba uint64, blocks uint32) scsi.CDB {
	cdb := scsi.CDB{byte(op), flags}
	binary.BigEndian.PutUint64(cdb[2:], lba)
	binary.BigEndian.PutUint32(cdb[10:], blocks)
	return cdb
}

func (m *model) next() (s step) {
	// The lengths straddle immediate data, the first burst and a whole burst.
	blocks := uint32(1 + m.IntN([]int{2, 20, 20, 140, 600}[m.IntN(5)]))
	kind := m.IntN(12)
	if kind == 0 {
		blocks = 1
	}
	total := uint64(len(m.bytes) / block)
	lba := m.Uint64N(total - uint64(blocks) + 1)
	extent := m.bytes[lba*block:][:blocks*block]
	outside := m.IntN(15) == 0
	if outside {
		lba, extent = total-uint64(m.Uint32N(blocks)), slices.Clone(extent)
	}
	fresh := rig.Random(m.Uint64(), len(extent))
	// guess returns the extent's bytes, and changes them in half of the calls.
	guess := func() []byte {
		expected := slices.Clone(extent)
		if m.IntN(2) == 0 {
			s.want, s.offending = scsi.CodeMiscompare, m.Uint64N(uint64(len(expected)))
			expected[s.offending]++
		}
		return expected
	}

	const compareBytes = 0x02
	switch kind {
	case 0:
		s.cdb, s.out = scsi.CompareAndWrite(lba, 1), append(guess(), fresh...)
		if s.want == scsi.CodeNone {
			copy(extent, fresh)
		}
	case 1, 2:
		s.cdb, s.out = scsi.Write(lba, blocks, kind == 1), fresh
		copy(extent, fresh)
	case 3:
		s.cdb, s.out = cdb16(scsi.OpWriteAndVerify16, compareBytes, lba, blocks), fresh
		copy(extent, fresh)
	case 4:
		s.cdb, s.out = cdb16(scsi.OpORWrite16, 0, lba, blocks), fresh
		for i := range extent {
			extent[i] |= fresh[i]
		}
	case 5:
		s.cdb, s.out = scsi.WriteSame16(lba, blocks, false), fresh[:block]
		copy(extent, bytes.Repeat(s.out, int(blocks)))
	case 6:
		s.cdb, s.out = scsi.WriteSame16(lba, blocks, true), make([]byte, block)
		clear(extent)
	case 7:
		s.cdb, s.out = scsi.Unmap(scsi.UnmapListLength), scsi.AppendUnmapList(nil, lba, blocks)
		clear(extent)
	case 8:
		s.cdb, s.out = cdb16(scsi.OpVerify16, compareBytes, lba, blocks), guess()
	case 9:
		s.cdb = cdb16(scsi.OpSynchronizeCache16, 0, lba, blocks)
	case 10:
		s.cdb, s.in = cdb16(scsi.OpRead16, 0, lba, blocks), slices.Clone(extent)
	default:
		s.cdb, s.in = scsi.Read(lba, blocks), slices.Clone(extent)
	}
	if outside {
		s.want = scsi.CodeLBAOutOfRange
	}
	return s
}

// do runs a command, and returns its sense if it has any.
func do(t *testing.T, disk *initiator.Disk, cdb scsi.CDB, in, out []byte) scsi.Sense {
	_, err := disk.Do(t.Context(), initiator.Command{CDB: cdb[:cdb.Opcode().CDBLength()], In: in, Out: out})
	if failure := new(initiator.SCSIError); errors.As(err, &failure) {
		if sense, ok := scsi.ParseSense(failure.Sense); ok {
			return sense
		}
	}
	if err != nil {
		t.Errorf("%x: %v", cdb, err)
	}
	return scsi.Sense{}
}

func openFile(t *testing.T, size int64) backend.Backend {
	file, err := backend.OpenFile(rig.File(t, size), backend.FileOptions{})
	rig.Check(t, err)
	t.Cleanup(func() { file.Close() })
	return file
}

const historySize = 2 * mib

func TestHistoryMatchesTheModel(t *testing.T) {
	eachTransport(t, func(t *testing.T, over transport) {
		server := serve(t, over, rig.Disks(rig.Memory(t, historySize), openFile(t, historySize)))
		for lun, name := range []string{"memory", "file"} {
			t.Run(name, func(t *testing.T) { checkHistory(t, rig.Dial(t, server.URL(over, lun), initiator.Options{})) })
		}
	})
}

// checkHistory runs a seeded history of commands on a new disk of historySize bytes.
func checkHistory(t *testing.T, disk *initiator.Disk) {
	m := model{rand.New(rand.NewPCG(7145, 7143)), make([]byte, historySize)}
	for i := range scaled(1000, 150) {
		s := m.next()
		what, in := fmt.Sprintf("step %d, %x", i, s.cdb), slices.Clone(s.in)
		clear(in)
		sense := do(t, disk, s.cdb, in, s.out)
		equal(t, what, sense.Code, s.want)
		if s.want == scsi.CodeNone {
			rig.Same(t, what, in, s.in)
		} else if s.want == scsi.CodeMiscompare && s.cdb.Opcode() == scsi.OpCompareAndWrite {
			equal(t, what+": the offset", sense.Information, s.offending)
		}
	}
	rig.Same(t, "the disk", contents(t, disk, 0, historySize), m.bytes)
	equal(t, "reconnects", reconnects(disk), 0)
}

// access is an operation on one block, which holds one byte throughout.
type access struct {
	op       scsi.Opcode
	old, new byte
}

// register is the sequential specification. A read returns the byte, and a swap 1 if it succeeded.
var register = porcupine.Model{
	Init: func() any { return byte(0) },
	Step: func(state, input, output any) (bool, any) {
		switch a := input.(access); {
		case a.op == scsi.OpRead10:
			return output == state, state
		case a.op == scsi.OpWrite10:
			return true, a.new
		case a.old == state:
			return output == byte(1), a.new
		}
		return output == byte(0), state
	},
}

// yielding lets other commands run between a comparison and its write.
type yielding struct{ backend.Backend }

func (y yielding) ReadAt(p []byte, off int64) (int, error) {
	defer time.Sleep(20 * time.Microsecond)
	return y.Backend.ReadAt(p, off)
}

func TestCompareAndWriteIsLinearizable(t *testing.T) {
	const sessions, operations, contended = 6, 300, 20
	for name, storage := range map[string]backend.Backend{
		"inline": rig.Memory(t, mib), "file": openFile(t, mib), "workers": yielding{rig.Memory(t, mib)},
	} {
		t.Run(name, func(t *testing.T) {
			server := rig.Serve(t, rig.Disks(storage))
			var disks []*initiator.Disk
			for i := range sessions {
				disks = append(disks, rig.Dial(t, server.URL([]transport{tcp, builtin}[i%2], 0), initiator.Options{}))
			}
			history := make([]porcupine.Operation, sessions*operations)
			var clock, swaps atomic.Int64
			var clients sync.WaitGroup
			for client, disk := range disks {
				clients.Go(func() {
					random, seen := rand.New(rand.NewPCG(uint64(client), 1)), byte(0)
					for i := range operations {
						a, call, result := access{old: seen, new: byte(random.Uint32())}, clock.Add(1), byte(0)
						switch random.IntN(5) {
						case 0: // A write that overlaps the block, of any length.
							before, after := random.IntN(contended), random.IntN(contended)
							a.op, seen = scsi.OpWrite10, a.new
							do(t, disk, scsi.Write(uint64(contended-before), uint32(before+1+after), false), nil, bytes.Repeat([]byte{a.new}, (before+1+after)*block))
						case 1, 2:
							data := make([]byte, block)
							do(t, disk, scsi.Read(contended, 1), data, nil)
							a.op, result, seen = scsi.OpRead10, data[0], data[0]
							if bytes.Count(data, data[:1]) != block {
								t.Error("a read saw parts of two writes")
							}
						default:
							a.op = scsi.OpCompareAndWrite
							data := slices.Concat(bytes.Repeat([]byte{a.old}, block), bytes.Repeat([]byte{a.new}, block))
							if do(t, disk, scsi.CompareAndWrite(contended, 1), nil, data).Code != scsi.CodeMiscompare {
								result, seen = 1, a.new
								swaps.Add(1)
							}
						}
						history[client*operations+i] = porcupine.Operation{ClientId: client, Input: a, Call: call, Output: result, Return: clock.Add(1)}
					}
				})
			}
			clients.Wait()
			equal(t, "the verdict", porcupine.CheckOperationsTimeout(register, history, rig.Timeout), porcupine.Ok)
			equal(t, "some swaps succeeded", swaps.Load() > 0, true)
		})
	}
}
