package transfer

import (
	"context"
	"encoding/binary"
	"errors"
	"strings"

	"go.uber.org/zap"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
)

// These bound what the target has to do at once, so that on slow media too each command ends well
// within the command timeout.
const (
	longestSegment = 16 << 20 // Its count of blocks must also fit in 16 bits.
	maxOffloads    = 8
)

// errOffload marks the failure of an EXTENDED COPY, after which a copy goes on without that command.
var errOffload = errors.New("the target did not copy between its disks")

// offload is how a target copies between two of its disks, with EXTENDED COPY (LID1).
type offload struct {
	from, to *remote
	prefix   []byte // A parameter list up to its one segment descriptor.
	segment  int64  // The most bytes in one command, in whole cells.
	commands int    // The most commands in flight.
}

// findOffload returns nil unless the target can do the copying.
func (c *copier) findOffload(ctx context.Context) (*offload, error) {
	from, to := c.from.remote, c.to.remote
	if from == nil || to == nil || c.WriteZeros || c.wholeCells() == (extent{}) || !sameTarget(from.url, to.url) {
		return nil, nil
	}
	// The command names each disk by its NAA, so the two must differ.
	if from.Info().NAA == to.Info().NAA {
		return nil, nil
	}
	o := &offload{from: from, to: to, prefix: listPrefix(from, to)}
	if o.prefix == nil {
		return nil, nil
	}
	// LIO refuses the command unless there is room for more than its whole answer.
	const parametersLength, room = 44, 512
	cdb := scsi.CDB{byte(scsi.OpReceiveCopyResults), byte(scsi.ActionCopyParameters)}
	binary.BigEndian.PutUint32(cdb[cdbLengthAt:], room)
	parameters, err := to.ask(ctx, cdb[:], room)
	if len(parameters) < parametersLength || !o.takeLimits(parameters) {
		return nil, err
	}
	return o, nil
}

// sameTarget also compares the portals. Two servers may have the same target name and even the same
// NAAs, as after a migration, and one would then copy from a disk of its own.
func sameTarget(a, b initiator.URL) bool {
	return strings.EqualFold(a.Address(), b.Address()) && iscsi.FoldName(a.Target) == iscsi.FoldName(b.Target)
}

// takeLimits reads the target's operating parameters, and reports whether they suit the copy.
func (o *offload) takeLimits(parameters []byte) bool {
	const acceptsNoListID = 0x01
	disks, segmentBytes := binary.BigEndian.Uint16(parameters[8:]), int64(binary.BigEndian.Uint32(parameters[16:]))
	concurrent, granularityShift := int(parameters[36]), parameters[37]
	o.segment = longestSegment
	if segmentBytes != 0 {
		o.segment = min(o.segment, segmentBytes)
	}
	o.segment -= o.segment % cellSize
	o.commands = min(max(concurrent, 1), maxOffloads)
	return parameters[4]&acceptsNoListID != 0 && disks >= 2 && o.segment > 0 && cellSize>>granularityShift > 0
}

// wholeCells returns the positions of the copy without a partial first or last cell.
func (c *copier) wholeCells() extent {
	start := (cellSize - c.Offset%cellSize) % cellSize
	if c.length-start < cellSize {
		return extent{}
	}
	return extent{start, c.length - (c.length-start)%cellSize}
}

// copyOnTarget has the target copy the whole cells. The rest goes through this process, as does all
// that follows a command which the target fails.
func (c *copier) copyOnTarget(ctx context.Context, o *offload) error {
	cells := c.wholeCells()
	position, err := c.copyRange(ctx, 0, cells.start, nil)
	for again := err == nil; again; {
		before := position
		position, err = c.offloadRange(ctx, o, extent{position, cells.end})
		// The initiator does not repeat a command that a lost session cut off, but repeating this one is safe.
		again = errors.Is(err, errOffload) && errors.Is(err, initiator.ErrInterrupted) && position > before
	}
	if errors.Is(err, errOffload) {
		c.log.Info("copying the rest through this process", zap.Int64("position", position), zap.Error(err))
	} else if err != nil {
		return err
	}
	_, err = c.copyRange(ctx, position, c.length, nil)
	return err
}

// offloadRange returns the position that it reached. After errOffload, no command is in flight.
func (c *copier) offloadRange(ctx context.Context, o *offload, cells extent) (int64, error) {
	g := grid{offset: c.Offset, end: cells.end, holes: true}
	p := &pipeline{slots: min(c.slots, o.commands), start: cells.start}
	p.source.worker = &segmentCutter{o.from, g, o.from.holeMap(), o.segment}
	p.destination.worker = &offloadWriter{remoteWriter: o.to.writer(g), offload: o, cdb: o.cdb()}
	err := c.watch(ctx, p, c.copying)
	for errors.Is(err, errOffload) && o.to.inFlight > 0 {
		if later := o.to.wait(ctx); later != nil && !errors.Is(later, errOffload) {
			err = later
		}
	}
	return p.reached.Load(), err
}

// segmentCutter is a source that reads nothing. Its chunks are holes, or cells for the target to copy.
type segmentCutter struct {
	*remote
	grid
	unmapped *holeMap
	segment  int64
}

func (s *segmentCutter) start(ctx context.Context, c *chunk) error {
	hole, length, err := s.unmapped.at(ctx, s.offset+c.position)
	if err != nil || hole && s.fillFromHole(c, length) {
		return err
	}
	length = min(length, s.segment, s.end-c.position)
	c.length = (length + cellSize - 1) / cellSize * cellSize
	c.last = c.position+c.length == s.end
	return nil
}

// offloadWriter sends its commands on the destination's session, which has the caller's ISID and so
// any reservation on that disk.
type offloadWriter struct {
	*remoteWriter
	offload *offload
	cdb     scsi.CDB
}

func (w *offloadWriter) start(ctx context.Context, c *chunk) error {
	if c.hole {
		return w.zero(ctx, c)
	}
	cell, _ := w.place(c)
	list := w.offload.appendList(w.Memory()[cell:cell], w.offset+c.position, c.length)
	w.submit(c, initiator.Request{Op: initiator.OpCommand, Command: initiator.Command{CDB: w.cdb[:], Out: list}})
	return w.countWritten(ctx, c.length)
}
