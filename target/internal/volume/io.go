package volume

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/goiser/goiser/target/backend"
)

// The functions in this file call the backend. The caller holds a lock on the bytes that they touch.

// Buffer is scratch space for operations that have no buffer of their own, such as a verify. They work through
// their range one Buffer at a time.
type Buffer [128 << 10]byte

// WithBuffer lends a Buffer, with stale contents, for the length of a call.
func (v *Volume) WithBuffer(use func(*Buffer) error) error {
	buffer := v.buffers.Get().(*Buffer)
	defer v.buffers.Put(buffer)
	return use(buffer)
}

// CanTry reports whether the backend has a way to read or write that is not meant to wait.
func (v *Volume) CanTry(write bool) bool {
	return write && v.tryWriter != nil || !write && v.tryReader != nil
}

// Try reads or writes if the backend can do so at once, and reports whether it did. CanTry must be
// true. The kernel may block the call all the same, so the caller needs a watchdog.
func (v *Volume) Try(write bool, p []byte, offset int64) (done bool) {
	_ = v.guarded(func() error { // The call that follows a failed try reports the error.
		if write {
			done = v.tryWriter.TryWriteAt(p, offset)
		} else {
			done = v.tryReader.TryReadAt(p, offset)
		}
		return nil
	})
	return done
}

// View returns the backend's own bytes in place of a copy, or nil if it has none in memory. They are
// good for as long as the caller holds its lock.
func (v *Volume) View(offset int64, length int) []byte {
	if v.memory == nil {
		return nil
	}
	return v.memory.View(offset, length)
}

// CanStart reports whether the backend has asynchronous transfers.
func (v *Volume) CanStart() bool { return v.starter != nil }

// Start offers a transfer to the backend, and reports whether it was taken. Like Try, it needs a watchdog.
func (v *Volume) Start(t *backend.Transfer) (started bool) {
	_ = v.guarded(func() error {
		started = v.starter.Start(t)
		return nil
	})
	return started
}

// Read fills p.
func (v *Volume) Read(p []byte, offset int64) error {
	return v.failure(v.Call(func() error {
		n, err := v.backend.ReadAt(p, offset)
		switch {
		case n != len(p):
			return cmp.Or(err, io.ErrUnexpectedEOF)
		case errors.Is(err, io.EOF): // io.ReaderAt allows this with the last byte.
			return nil
		}
		return err
	}), reading, offset)
}

// Write writes p, which may stay in a cache until the next Flush.
func (v *Volume) Write(p []byte, offset int64) error { return v.write(v.backend.WriteAt, p, offset) }

// CanWriteDurably reports whether the backend can make one write durable without a Flush.
func (v *Volume) CanWriteDurably() bool { return v.durable != nil }

// WriteDurably writes p to stable storage. CanWriteDurably must be true.
func (v *Volume) WriteDurably(p []byte, offset int64) error {
	return v.write(v.durable.WriteDurableAt, p, offset)
}

func (v *Volume) write(writeAt func([]byte, int64) (int, error), p []byte, offset int64) error {
	return v.failure(v.Call(func() error {
		n, err := writeAt(p, offset)
		if n != len(p) {
			return cmp.Or(err, io.ErrShortWrite)
		}
		return err
	}), writing, offset)
}

// Scan reads a range piece by piece, and shows each piece to visit with its position in the range.
func (v *Volume) Scan(r Range, visit func(piece []byte, at int) error) error {
	return v.WithBuffer(func(buffer *Buffer) error {
		for at := 0; int64(at) < r.Length; at += len(buffer) {
			piece := buffer[:min(int64(len(buffer)), r.Length-int64(at))]
			if err := v.Read(piece, r.Offset+int64(at)); err != nil {
				return err
			}
			if err := visit(piece, at); err != nil {
				return err
			}
		}
		return nil
	})
}

// Probe reads a range and discards the data, to test that it is readable or to bring it into a cache.
func (v *Volume) Probe(r Range) error { return v.Scan(r, func([]byte, int) error { return nil }) }

// Fill writes one block over and over.
func (v *Volume) Fill(r Range, block []byte) error {
	if v.repeater != nil {
		return v.failure(v.Call(func() error { return v.repeater.WriteSame(block, r.Offset, r.Length) }), writing, r.Offset)
	}
	return v.WithBuffer(func(buffer *Buffer) error {
		step := min(int64(len(buffer)), r.Length)
		for at := 0; int64(at) < step; at += len(block) {
			copy(buffer[at:], block)
		}
		for at := int64(0); at < r.Length; at += step {
			if err := v.Write(buffer[:min(step, r.Length-at)], r.Offset+at); err != nil {
				return err
			}
		}
		return nil
	})
}

// Zero makes a range of whole blocks read as zeros, in the cheapest way that the backend has. With
// discard, that may free its space.
func (v *Volume) Zero(r Range, blockSize int, discard bool) error {
	err := errors.ErrUnsupported
	if discard && v.discarder != nil {
		err = v.Call(func() error { return v.discarder.Discard(r.Offset, r.Length) })
	}
	if errors.Is(err, errors.ErrUnsupported) && v.zeroer != nil {
		err = v.Call(func() error { return v.zeroer.WriteZeroes(r.Offset, r.Length) })
	}
	if errors.Is(err, errors.ErrUnsupported) {
		return v.Fill(r, make([]byte, blockSize))
	}
	return v.failure(err, zeroing, r.Offset)
}

// Allocation describes the run of bytes that starts at offset. It needs no lock.
func (v *Volume) Allocation(offset int64) (allocated bool, length int64, err error) {
	if v.mapper == nil {
		return true, math.MaxInt64, nil
	}
	err = v.Call(func() (err error) {
		allocated, length, err = v.mapper.Allocation(offset)
		if err == nil && length <= 0 {
			return fmt.Errorf("the backend reports a run of %d bytes", length)
		}
		return err
	})
	return allocated, length, v.failure(err, mapping, offset)
}
