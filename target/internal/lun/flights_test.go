package lun

import (
	"encoding/binary"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/internal/wait"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/internal/async"
)

// airfield is a backend whose transfers end when the test says so.
type airfield struct {
	backend.Backend
	started chan async.Transfer
}

func (a airfield) Start(t async.Transfer) async.End {
	a.started <- t
	return func(result, length int) bool { return result == length }
}

// end ends the oldest transfer, having moved so many of its bytes.
func (a airfield) end(t *testing.T, moved int) {
	transfer := <-a.started
	move := a.ReadAt
	if transfer.Write {
		move = a.WriteAt
	}
	if _, err := move(transfer.Data[:moved], transfer.Offset); err != nil {
		t.Error(err)
	}
	outcome, _ := binary.Append(nil, binary.NativeEndian, async.Outcome{Tag: transfer.Tag, Result: int32(moved)})
	if _, err := unix.Write(transfer.Pipe, outcome); err != nil {
		t.Error(err)
	}
}

func TestFlights(t *testing.T) {
	field := airfield{newMemory(t), make(chan async.Transfer, 1)}
	h := connect(t, "a", newDisk(t, Config{Backend: field}))
	h.watches = true
	for i, moved := range []int{1024, 512, 0} { // Workers make up for a flight that falls short.
		fill := byte(i + 1)
		write := h.send(scsi.Write(8, 2, false), filled(fill, fill))
		h.pending(write)
		field.end(t, moved)
		wait.Block(h.AppendInterests(nil))
		h.poll()
		h.ends(write, good)

		read := h.send(scsi.Read(8, 2), nil)
		field.end(t, moved)
		if h.poll(); string(h.ends(read, good).Data) != string(filled(fill, fill)) {
			t.Errorf("after flights that moved %d bytes, the blocks are wrong", moved)
		}
	}

	h.send(scsi.Read(8, 2), nil)
	var ending sync.WaitGroup
	defer ending.Wait()
	ending.Go(func() { field.end(t, 1024) })
	if h.Close(); len(field.started) > 0 {
		t.Error("Close returns while the backend has a buffer")
	}
}
