package lun

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/internal/async"
)

// medium is a backend, with the abilities that it was found to have.
type medium struct {
	backend   backend.Backend
	file      *backend.File // not one that is wrapped, which the ring would bypass
	async     async.Backend
	tryReader backend.TryReader
	tryWriter backend.TryWriter
	durable   backend.DurableWriter
	discarder backend.Discarder
	zeroer    backend.Zeroer
	mapper    backend.Mapper
	repeater  backend.Repeater
	shared    backend.Shared
	flusher   flusher
	scratch   sync.Pool
}

// scratchSize is the step in which commands work that have no buffer to read into.
const scratchSize = 128 << 10

type scratch [scratchSize]byte

func (m *medium) attach(b backend.Backend, properties backend.Properties) {
	m.backend = b
	m.file, _ = b.(*backend.File)
	m.async, _ = b.(async.Backend)
	m.tryReader, _ = b.(backend.TryReader)
	m.tryWriter, _ = b.(backend.TryWriter)
	m.durable, _ = b.(backend.DurableWriter)
	m.zeroer, _ = b.(backend.Zeroer)
	m.repeater, _ = b.(backend.Repeater)
	m.shared, _ = b.(backend.Shared)
	if !properties.FullyProvisioned {
		m.discarder, _ = b.(backend.Discarder)
	}
	if m.discarder != nil {
		m.mapper, _ = b.(backend.Mapper)
	}
	m.flusher.init(func() error { return nil })
	if b != nil && !properties.ReadOnly {
		m.flusher.sync = b.Sync
	}
	m.scratch.New = func() any { return new(scratch) }
}

// failed logs a backend's error, if there is one, and returns its sense.
func (d *Disk) failed(err error, action string, offset int64, code scsi.Code) error {
	if err == nil {
		return nil
	}
	if !errors.Is(err, backend.ErrStandby) {
		d.logFailure(fmt.Errorf("%s at byte %d: %w", action, offset, err))
	}
	return backendSense(err, code)
}

func (d *Disk) read(p []byte, offset int64) error {
	n, err := d.backend.ReadAt(p, offset)
	switch {
	case n != len(p):
		err = cmp.Or(err, io.ErrUnexpectedEOF)
	case errors.Is(err, io.EOF): // io.ReaderAt allows this with the last byte
		err = nil
	}
	return d.failed(err, "read", offset, scsi.CodeUnrecoveredReadError)
}

func (d *Disk) write(p []byte, offset int64) error {
	return d.writeWith(d.backend.WriteAt, p, offset)
}

func (d *Disk) writeWith(write func([]byte, int64) (int, error), p []byte, offset int64) error {
	n, err := write(p, offset)
	if n != len(p) {
		err = cmp.Or(err, io.ErrShortWrite)
	}
	return d.failed(err, "write", offset, scsi.CodeWriteError)
}

func (d *Disk) flush() error { return d.flushSense(d.flusher.flush()) }

func (d *Disk) flushSense(err error) error {
	if err == nil {
		return nil
	}
	d.logFailure(fmt.Errorf("flush failed, and will until the disk is opened again: %w", err))
	return backendSense(err, scsi.CodeWriteError)
}

// settle ends a command that changed the medium, by flushing if the command
// asks for that or the write cache is off.
func (d *Disk) settle(fua bool) error {
	if fua || d.has(writeThrough) {
		return d.flush()
	}
	return nil
}

// scan reads an extent piece by piece, and shows each piece to visit together
// with its position in the extent.
func (d *Disk) scan(e extent, visit func(piece []byte, at int) error) error {
	buffer := d.scratch.Get().(*scratch)
	defer d.scratch.Put(buffer)
	for at := int64(0); at < e.length; at += scratchSize {
		piece := buffer[:min(scratchSize, e.length-at)]
		if err := d.read(piece, e.offset+at); err != nil {
			return err
		}
		if err := visit(piece, int(at)); err != nil {
			return err
		}
	}
	return nil
}

// probe reads an extent, only to have read it.
func (d *Disk) probe(e extent) error { return d.scan(e, func([]byte, int) error { return nil }) }

// fill writes one block over and over.
func (d *Disk) fill(e extent, block []byte) error {
	if d.repeater != nil {
		return d.failed(d.repeater.WriteSame(block, e.offset, e.length), "write", e.offset, scsi.CodeWriteError)
	}
	buffer := d.scratch.Get().(*scratch)
	defer d.scratch.Put(buffer)
	for at := 0; int64(at) < min(scratchSize, e.length); at += len(block) {
		copy(buffer[at:], block)
	}
	for at := int64(0); at < e.length; at += scratchSize {
		if err := d.write(buffer[:min(scratchSize, e.length-at)], e.offset+at); err != nil {
			return err
		}
	}
	return nil
}

// zero makes an extent read as zeros in the cheapest way that the backend has.
// With unmap, that may free its space.
func (d *Disk) zero(e extent, unmap bool) error {
	err := errors.ErrUnsupported
	if unmap && d.discarder != nil {
		err = d.discarder.Discard(e.offset, e.length)
	}
	if errors.Is(err, errors.ErrUnsupported) && d.zeroer != nil {
		err = d.zeroer.WriteZeroes(e.offset, e.length)
	}
	if errors.Is(err, errors.ErrUnsupported) {
		return d.fill(e, make([]byte, d.blockSize()))
	}
	return d.failed(err, "zeroing", e.offset, scsi.CodeWriteError)
}
