package lun

import (
	"cmp"
	"math"
	"slices"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/volume"
)

// These limits bound how long one command can take. Block Limits advertises them.
const (
	maxWriteSameBlocks  = 0xffff
	maxUnmapBytes       = 512 << 20
	maxUnmapDescriptors = 256
	maxStatusRuns       = 255
)

// UNMAP and GET LBA STATUS have lists of the same shape.
const (
	listHeaderLength       = 8
	extentDescriptorLength = 16
)

func decodeWriteSame(c *Command) error {
	const noDataOut = 0x01
	d := c.disk()
	if c.CDB[1]&scsi.FlagUnmap != 0 && !d.thin() {
		return badCDB(1, 3)
	}
	if err := decodeExtent(c); err != nil {
		return err
	}
	// SBC lets a count of zero mean the rest of the disk. It is refused, because one mistake would erase the
	// disk.
	if c.extent.Length == 0 || c.extent.Length>>d.blockShift > maxWriteSameBlocks {
		return c.badBlockCount()
	}
	if c.CDB[1]&noDataOut != 0 {
		return c.expectExactly(0)
	}
	return c.expectExactly(d.blockSize())
}

// writeSame unmaps only if the block is all zeros, since that is what unmapped blocks read as.
func writeSame(c *Command) error {
	d, block := c.disk(), c.parameters()
	err := c.locked(c.extent, func() error {
		if slices.ContainsFunc(block, func(b byte) bool { return b != 0 }) {
			return d.volume.Fill(c.extent, block)
		}
		return d.volume.Zero(c.extent, d.blockSize(), c.CDB[1]&scsi.FlagUnmap != 0 && d.unmapsToZeros())
	})
	if err != nil {
		return err
	}
	return d.flushIfNeeded(false)
}

func unmap(c *Command) error {
	d := c.disk()
	extents, err := d.parseUnmap(c.parameters())
	if err != nil {
		return err
	}
	for _, e := range extents {
		if err := c.locked(e, func() error { return d.volume.Zero(e, d.blockSize(), true) }); err != nil {
			return err
		}
	}
	return d.flushIfNeeded(false)
}

func (d *Disk) parseUnmap(list []byte) ([]volume.Range, error) {
	if len(list) == 0 {
		return nil, nil
	}
	if len(list) < listHeaderLength {
		return nil, illegal(scsi.CodeParameterListLength)
	}
	count := int(be.Uint16(list[2:])) / extentDescriptorLength // a partial last one is ignored
	switch end := listHeaderLength + count*extentDescriptorLength; {
	case end > len(list):
		return nil, illegal(scsi.CodeParameterListLength)
	case end > 2+int(be.Uint16(list)):
		return nil, badParameter(0)
	case count > maxUnmapDescriptors:
		return nil, badParameter(2)
	}
	var extents []volume.Range
	var total int64
	for i := range count {
		at := listHeaderLength + i*extentDescriptorLength
		e, err := d.byteRange(be.Uint64(list[at:]), uint64(be.Uint32(list[at+8:])))
		if err != nil {
			return nil, err
		}
		total += e.Length
		if total > maxUnmapBytes {
			return nil, badParameter(at + 8)
		}
		if e.Length > 0 {
			extents = append(extents, e)
		}
	}
	return merged(extents), nil
}

// merged joins extents that touch. That saves calls, and frees allocation units
// that no single extent covers.
func merged(extents []volume.Range) (joined []volume.Range) {
	slices.SortFunc(extents, func(a, b volume.Range) int { return cmp.Compare(a.Offset, b.Offset) })
	for _, e := range extents {
		if last := len(joined) - 1; last >= 0 && e.Offset <= joined[last].End() {
			joined[last].Length = max(joined[last].Length, e.End()-joined[last].Offset)
		} else {
			joined = append(joined, e)
		}
	}
	return joined
}

func decodeLBAStatus(c *Command) (err error) {
	lba, allocation := c.CDB.Extent()
	c.extent, err = c.disk().byteRange(lba, 1)
	c.expect(scsi.DataIn, int(min(allocation, listHeaderLength+maxStatusRuns*extentDescriptorLength)))
	return err
}

func getLBAStatus(c *Command) error {
	const deallocated = 1
	d := c.disk()
	b := make([]byte, listHeaderLength)
	for lba, end := uint64(c.extent.Offset>>d.blockShift), d.blocks(); lba < end; {
		mapped, blocks, err := d.provisioning(lba)
		if err != nil {
			return err
		}
		blocks = min(blocks, end-lba, math.MaxUint32)
		b = be.AppendUint64(b, lba)
		b = be.AppendUint32(b, uint32(blocks))
		b = append(b, bit(!mapped, deallocated), 0, 0, 0)
		lba += blocks
		if len(b)+extentDescriptorLength > c.Length {
			break
		}
	}
	be.PutUint32(b, uint32(len(b)-4))
	return c.reply(b)
}

// provisioning describes the run of blocks that starts at lba. A block is mapped
// if any byte of it is.
func (d *Disk) provisioning(lba uint64) (mapped bool, blocks uint64, err error) {
	mapped, length, err := d.volume.Allocation(int64(lba << d.blockShift))
	if err != nil {
		return false, 0, err
	}
	if mapped || length < int64(d.blockSize()) {
		return true, uint64(length-1)>>d.blockShift + 1, nil
	}
	return false, uint64(length) >> d.blockShift, nil
}
