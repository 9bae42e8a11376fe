package initiator

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/goiser/goiser/internal/scsi"
)

// lunAddress returns the address of the disk on this session's target.
func (s *session) lunAddress() uint64 {
	if s.plainLUN.Load() {
		return scsi.PlainLUN(uint16(s.path.url.LUN))
	}
	return s.path.lun
}

// switchToPlainLUN is for a LUN that was not found at its standard address. If the target lists the
// plain one, as LIO does above 255, the session uses that from now on. It reports whether it switched.
func (s *session) switchToPlainLUN(ctx context.Context) bool {
	plain := scsi.PlainLUN(uint16(s.path.url.LUN))
	if plain == s.lunAddress() || !slices.Contains(s.listLUNs(ctx), plain) {
		return false
	}
	s.plainLUN.Store(true)
	return true
}

// listLUNs returns the addresses that the target lists, or none if it does not say.
func (s *session) listLUNs(ctx context.Context) (addresses []uint64) {
	const entrySize = 8
	room := min(scratchSize, s.capacity.Transfer)
	b, err := s.run(ctx, scsi.ReportLUNs(uint32(room)), nil, room)
	if err != nil || len(b) < entrySize {
		return nil
	}
	end := min(int64(len(b)), entrySize+int64(binary.BigEndian.Uint32(b)))
	for b = b[entrySize:end]; len(b) >= entrySize; b = b[entrySize:] {
		addresses = append(addresses, binary.BigEndian.Uint64(b))
	}
	return addresses
}

// missingLUN returns the error for a LUN with no disk, which names those that have one.
func (s *session) missingLUN(ctx context.Context) error {
	const mostNamed = 16
	var others []string
	for _, address := range s.listLUNs(ctx) {
		if lun, ok := scsi.DecodeLUN(address); ok && int(lun) != s.path.url.LUN {
			others = append(others, strconv.Itoa(int(lun)))
		}
	}
	remedy := "give this initiator one on the target, as `iser-target export add` does"
	if len(others) > mostNamed {
		others = append(others[:mostNamed], "...")
	}
	if len(others) > 0 {
		remedy = "check the URL against the LUNs of its other disks: " + strings.Join(others, ", ")
	}
	return fmt.Errorf("%w: the target has no disk at LUN %d; %s", ErrNoLUN, s.path.url.LUN, remedy)
}
