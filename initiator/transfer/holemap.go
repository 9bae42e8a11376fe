package transfer

import (
	"context"
	"encoding/binary"
	"math"

	"github.com/goiser/goiser/internal/scsi"
)

// The answer to GET LBA STATUS is a header and a descriptor for each run of blocks.
const (
	statusHeaderLength     = 8
	statusDescriptorLength = 16

	statusMask        = 0x0f
	statusDeallocated = 1
	statusAnchored    = 2
)

const (
	// A target may need a trip to its storage for each run, so a short copy asks for few.
	firstRuns, maxRuns = 8, 255
	// maxAssumedData is the most bytes that are assumed to be data, without a command to find out.
	maxAssumedData = 256 << 20
)

// holeMap finds a disk's holes with GET LBA STATUS, for a caller whose offsets never go back. It
// knows only of holes that are at least a cell long, and that the disk promises to read as zeros.
type holeMap struct {
	disk  *remote
	holes []extent // Those of the last answer, in order.
	next  int      // The first of them that the caller has not passed.
	known int64    // The offset from which the disk must be asked again.

	runs int // How many runs the next command asks for.
	// assumedData is how many bytes are assumed to be data after an answer with no hole, and doubles with each
	// such answer. Each command stops the copy for a round trip, and a fragmented disk would otherwise need
	// one for every few cells.
	assumedData int64
	cdb         scsi.CDB
}

func (r *remote) holeMap() *holeMap {
	m := &holeMap{disk: r, runs: firstRuns}
	if !r.Info().UnmappedReadsZeros {
		m.known = math.MaxInt64
	}
	return m
}

// at describes the run that starts at a block's offset. What is not a hole may hold data.
func (m *holeMap) at(ctx context.Context, offset int64) (hole bool, length int64, err error) {
	if offset >= m.known {
		if err := m.ask(ctx, offset); err != nil {
			return false, 0, err
		}
	}
	for m.next < len(m.holes) && m.holes[m.next].end <= offset {
		m.next++
	}
	switch {
	case m.next == len(m.holes):
		return false, m.known - offset, nil
	case m.holes[m.next].start <= offset:
		return true, m.holes[m.next].end - offset, nil
	}
	return false, m.holes[m.next].start - offset, nil
}

// trim returns a range without the holes at its two ends. It is empty if the range has only holes.
func (m *holeMap) trim(ctx context.Context, whole extent) (mapped extent, err error) {
	for offset := whole.start; offset < whole.end; {
		hole, length, err := m.at(ctx, offset)
		if err != nil {
			return extent{}, err
		}
		end := offset + min(length, whole.end-offset)
		if !hole {
			if mapped == (extent{}) {
				mapped.start = offset
			}
			mapped.end = end
		}
		offset = end
	}
	return mapped, nil
}

func (m *holeMap) ask(ctx context.Context, offset int64) error {
	size := statusHeaderLength + m.runs*statusDescriptorLength
	m.cdb = scsi.GetLBAStatus(uint64(offset/m.disk.blockSize), uint32(size))
	answer, err := m.disk.ask(ctx, m.cdb[:], size)
	if err != nil {
		return err
	}
	m.holes, m.known = appendHoles(m.holes[:0], answer, extent{offset, m.disk.size}, m.disk.blockSize)
	m.next, m.runs = 0, min(2*m.runs, maxRuns)
	switch {
	case m.known == offset: // The disk has told nothing, so it is not asked again.
		m.known = math.MaxInt64
	case len(m.holes) > 0:
		// A hole may go on past the answer, so the next command starts with the cell that it cuts.
		m.assumedData, m.known = 0, m.known/cellSize*cellSize
	default:
		m.assumedData = min(max(2*m.assumedData, cellSize), maxAssumedData)
		m.known = offset + max(m.known-offset, min(m.assumedData, m.disk.size-offset))
	}
	return nil
}

// appendHoles parses the response to a GET LBA STATUS for the start of a range, and also returns the offset up
// to which it describes the disk. It stops at a descriptor that does not follow on from the one before.
func appendHoles(holes []extent, answer []byte, within extent, blockSize int64) (_ []extent, reach int64) {
	const lengthSize = 4
	if len(answer) < statusHeaderLength {
		return holes, within.start
	}
	answer = answer[:min(int64(len(answer)), lengthSize+int64(binary.BigEndian.Uint32(answer)))]
	hole := extent{within.start, within.start} // It ends where the runs so far end, and may be empty.
	keep := func() {
		if hole.end-hole.start >= cellSize {
			holes = append(holes, hole)
		}
	}
	for at := statusHeaderLength; at+statusDescriptorLength <= len(answer) && hole.end < within.end; at += statusDescriptorLength {
		first, blocks := binary.BigEndian.Uint64(answer[at:]), uint64(binary.BigEndian.Uint32(answer[at+8:]))
		// The first run may begin before the block that was asked about.
		wanted := uint64(hole.end / blockSize)
		if first > wanted || first+blocks <= wanted || first < wanted && at > statusHeaderLength {
			break
		}
		end := int64(min(first+blocks, uint64(within.end/blockSize))) * blockSize
		if status := answer[at+12] & statusMask; status != statusDeallocated && status != statusAnchored {
			keep()
			hole.start = end
		}
		hole.end = end
	}
	keep()
	return holes, hole.end
}
