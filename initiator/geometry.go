package initiator

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/bits"

	"github.com/goiser/goiser/internal/scsi"
)

// These sizes keep one UNMAP or WRITE SAME well within the command timeout, on slow media too.
const (
	maxUnmapBytes     = 1 << 30
	maxWriteSameBytes = 32 << 20
)

// readGeometry reads the disk's size, limits and cache.
func (s *session) readGeometry(ctx context.Context, d *description, pages vpd) error {
	provisioned, zeroed, err := s.readCapacity(ctx, d)
	if err != nil {
		return err
	}
	d.takeLimits(pages, provisioned, zeroed)
	return s.readCache(ctx, d)
}

// readCapacity also returns whether the disk is thin, and whether unmapped blocks read as zeros.
func (s *session) readCapacity(ctx context.Context, d *description) (provisioned, zeroed bool, err error) {
	const shortSize, longSize, minBlockSize = 8, 32, 512
	b, err := s.run(ctx, scsi.ReadCapacity16(longSize), nil, longSize)
	if hasSense(err, scsi.KeyIllegalRequest) && !errors.Is(err, ErrNoLUN) {
		b, err = s.run(ctx, scsi.ReadCapacity10(), nil, shortSize)
		b = append(make([]byte, 4), b...) // This pads the last LBA to 64 bits, as READ CAPACITY (16) has it.
	}
	if err != nil {
		return false, false, err
	}
	b = padded(b, longSize)
	lastBlock, blockSize := binary.BigEndian.Uint64(b), binary.BigEndian.Uint32(b[8:])
	if bits.OnesCount32(blockSize) != 1 || blockSize < minBlockSize || int64(blockSize) > int64(min(zerosSize, d.MaxTransfer)) ||
		lastBlock >= math.MaxInt64/uint64(blockSize) {
		return false, false, fmt.Errorf("a disk whose last block is %d and has %d bytes cannot be used; serve it with blocks of 512 or 4096", lastBlock, blockSize)
	}
	d.BlockSize, d.PhysicalBlockSize = int(blockSize), int(blockSize)<<(b[13]&0x0f)
	d.Size = int64(lastBlock+1) * int64(blockSize)
	return b[14]&0x80 != 0, b[14]&0x40 != 0, nil
}

func (d *description) takeLimits(pages vpd, provisioned, zeroed bool) {
	const limitsSize, offersUnmap, offersWriteSame, solidState = 60, 0x80, 0x40, 1
	limits, offers := padded(pages[scsi.VPDBlockLimits], limitsSize), padded(pages[scsi.VPDProvisioning], 2)[1]
	blockSize := int64(d.BlockSize)
	// within converts a limit in blocks to bytes, and caps it at most. A limit of zero means no limit.
	within := func(blocks uint64, most int64) int64 {
		if blocks == 0 {
			blocks = math.MaxUint64
		}
		return int64(min(blocks, uint64(most/blockSize))) * blockSize
	}
	transfer, unmap := binary.BigEndian.Uint32(limits[4:]), binary.BigEndian.Uint32(limits[16:])
	writeSame := binary.BigEndian.Uint64(limits[32:])
	d.MaxTransfer = int(within(uint64(transfer), int64(d.MaxTransfer)))
	d.maxUnmap, d.maxWriteSame = within(uint64(unmap), maxUnmapBytes), within(writeSame, maxWriteSameBytes)

	unmapsBySame := provisioned && offers&offersWriteSame != 0
	d.takesUnmap = provisioned && (offers&offersUnmap != 0 || pages[scsi.VPDProvisioning] == nil && unmap != 0)
	// Some targets answer GOOD to a WRITE SAME that they ignore, but none of those advertises it.
	d.WriteSame, d.ZeroingFrees = writeSame != 0 || unmapsBySame, unmapsBySame && zeroed
	d.UnmappedReadsZeros = provisioned && zeroed
	d.Thin = d.takesUnmap || unmapsBySame
	if d.Thin {
		d.MaxDiscard = d.maxWriteSame
		if d.takesUnmap {
			d.MaxDiscard = d.maxUnmap
		}
		d.DiscardGranularity = max(int64(binary.BigEndian.Uint32(limits[24:])), 1) * blockSize
	}
	d.Rotational = binary.BigEndian.Uint16(padded(pages[scsi.VPDBlockCharacteristics], 2)) > solidState
}

// readCache reads the caching mode page. A disk that does not return it is assumed to have a write cache and
// no FUA, which is safe and costs only flushes.
func (s *session) readCache(ctx context.Context, d *description) error {
	const size, headerSize, writeProtected, takesFUA, writeCache = 192, 4, 0x80, 0x10, 0x04
	d.WriteCache = true
	b, err := s.run(ctx, scsi.ModeSense6(scsi.ModeCaching, size), nil, size)
	if _, answered := errors.AsType[*SCSIError](err); answered || err == nil && len(b) < headerSize {
		return nil
	} else if err != nil {
		return err
	}
	d.ReadOnly, d.takesFUA = b[2]&writeProtected != 0, b[2]&takesFUA != 0
	if page := b[min(len(b), headerSize+int(b[3])):]; len(page) > 2 && scsi.ModePage(page[0]&0x3f) == scsi.ModeCaching {
		d.WriteCache = page[2]&writeCache != 0
	}
	return nil
}
