package transfer

import (
	"context"
	"errors"
	"fmt"
	"io"

	"golang.org/x/sys/unix"
)

type localReader struct {
	*local
	sleeper
	grid
	memory []byte
}

func (r *localReader) start(_ context.Context, c *chunk) error {
	from, to := r.place(c)
	if !r.stream && to-from == cellSize && r.fillFromHole(c, r.holeAt(c.position)) {
		return nil
	}
	var n int
	var err error
	if r.stream {
		n, err = io.ReadFull(r.File, r.memory[from:to])
	} else {
		n, err = r.ReadAt(r.memory[from:to], r.base+c.position)
		if errors.Is(err, io.EOF) {
			return fmt.Errorf("%s shrank while it was being read; copy it again", r.name)
		}
	}
	c.data, c.length = r.memory[from:from+int64(n)], int64(n)
	c.last = err != nil || c.position+c.length == r.end
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
		return r.failed("read", err)
	}
	return nil
}

// holeAt returns how many bytes from a position on are known to have no data.
func (r *localReader) holeAt(position int64) int64 {
	data, err := unix.Seek(int(r.Fd()), r.base+position, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		data, err = r.Seek(0, io.SeekEnd)
	}
	if err != nil {
		return 0
	}
	return data - r.base - position
}

type localWriter struct {
	*local
	sleeper
}

func (w *localWriter) start(ctx context.Context, c *chunk) (err error) {
	switch {
	case w.stream:
		_, err = w.Write(c.data)
	case w.size != unknownSize && c.position+c.length > w.size:
		return ErrTooLong
	case !c.hole:
		_, err = w.WriteAt(c.data, c.position)
	case w.replacement == nil: // A new file has a hole wherever nothing is written.
		err = w.zeroDevice(ctx, c)
	}
	if err != nil {
		return w.failed("write", err)
	}
	return nil
}

// zeroDevice writes zeros unless the device can zero the range itself. The kernel punches a hole in
// a device only if the range then reads as zeros, and only in whole sectors.
func (w *localWriter) zeroDevice(ctx context.Context, c *chunk) (err error) {
	if unix.Fallocate(int(w.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, c.position, c.length) == nil {
		return nil
	}
	for done := int64(0); done < c.length && err == nil; done += cellSize {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		_, err = w.WriteAt(zeroCell[:], c.position+done)
	}
	return err
}
