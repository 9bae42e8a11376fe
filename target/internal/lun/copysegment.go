package lun

import (
	"bytes"

	"github.com/goiser/goiser/target/internal/volume"
)

// copyEnd is a copy's use of one of its disks.
type copyEnd struct {
	command   *Command
	itl       *itlNexus
	blockedBy restriction
}

// Check implements volume.Owner.
func (e copyEnd) Check() error { return e.command.mayUse(e.itl, e.blockedBy) }

func (e copyEnd) locked(r volume.Range, use func() error) error {
	e.command.copyingOn.Store(e.itl.disk.volume)
	defer e.command.copyingOn.Store(nil)
	return withLock(e.itl.disk.volume, &volume.Lock{Range: r, Exclusive: e.blockedBy == writes, Owner: e}, use)
}

// copySegment shares blocks where the filesystem can, and copies the rest.
func (c *Command) copySegment(s segment) error {
	rest := []segment{s}
	shared := s.to.disk.volume.Clonable(s.destination, s.from.disk.volume, s.source.Offset)
	if shared.Length > 0 && c.cloneSegment(s.part(shared.Offset, shared.End())) {
		rest = []segment{s.part(s.destination.Offset, shared.Offset), s.part(shared.End(), s.destination.End())}
	}
	for _, part := range rest {
		if err := c.copyBytes(part); err != nil {
			return err
		}
	}
	return copyEnd{c, s.to, writes}.locked(volume.Range{}, func() error { return s.to.disk.flushIfNeeded(false) })
}

// part returns the part of a segment that goes to the given bytes of the destination.
func (s segment) part(start, end int64) segment {
	s.source = volume.Range{Offset: s.source.Offset + start - s.destination.Offset, Length: end - start}
	s.destination = volume.Range{Offset: start, Length: end - start}
	return s
}

// cloneSegment tries to make the destination share the source's blocks, and reports whether it did. It drops any
// error, because the caller then copies the bytes, which succeeds or fails with the right one.
func (c *Command) cloneSegment(s segment) (cloned bool) {
	source, destination := s.from.disk.volume, s.to.disk.volume
	_ = c.fenceable(func() error {
		return copyEnd{c, s.to, writes}.locked(s.destination, func() error {
			// Waiting for this second lock could deadlock with a copy in the other direction.
			reading := &volume.Lock{Range: s.source, Owner: copyEnd{c, s.from, reads}}
			if err := source.TryLock(reading); err != nil {
				return err
			}
			defer source.Unlock(reading)
			cloned = destination.Clone(s.destination, source, s.source.Offset)
			return nil
		})
	})
	return cloned
}

// copyBytes copies a segment through a buffer, and holds one lock at a time.
func (c *Command) copyBytes(s segment) error {
	from, to := copyEnd{c, s.from, reads}, copyEnd{c, s.to, writes}
	source, destination := s.from.disk.volume, s.to.disk.volume
	// Going backwards keeps an overlapping copy from overwriting its own source.
	backwards := source == destination && s.source.Offset < s.destination.Offset && s.destination.Offset < s.source.End()
	return source.WithBuffer(func(buffer *volume.Buffer) error {
		for done := int64(0); done < s.source.Length; done += int64(len(buffer)) {
			length := min(int64(len(buffer)), s.source.Length-done)
			at := done
			if backwards {
				at = s.source.Length - done - length
			}
			piece := buffer[:length]
			read, write := volume.Range{Offset: s.source.Offset + at, Length: length}, volume.Range{Offset: s.destination.Offset + at, Length: length}
			if err := from.locked(read, func() error { return source.Read(piece, read.Offset) }); err != nil {
				return err
			}
			// An abort on the command's own disk must wait for the write too.
			err := c.fenceable(func() error {
				return to.locked(write, func() error { return s.to.disk.writeSparsely(piece, write) })
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// writeSparsely unmaps a range in place of writing zeros to it, so that a copy of a mostly empty disk
// does not fill a thin one's storage.
func (d *Disk) writeSparsely(piece []byte, r volume.Range) error {
	allZeros := piece[0] == 0 && bytes.Equal(piece[1:], piece[:len(piece)-1])
	if allZeros && d.unmapsToZeros() {
		return d.volume.Zero(r, d.blockSize(), true)
	}
	return d.volume.Write(piece, r.Offset)
}
