package lun

import (
	"sync/atomic"

	"github.com/goiser/goiser/internal/scsi"
)

// Traffic counts READ and WRITE commands, and the bytes of those that ended well.
type Traffic struct {
	Reads, Writes           uint64
	BytesRead, BytesWritten uint64
}

// statistics is what a logical unit has seen since it was opened. Sessions count their own traffic
// anyway, so the disk adds up their counters when it is asked, and an I/O costs nothing more.
type statistics struct {
	readErrors, writeErrors, otherErrors atomic.Uint64

	// The disk's mu guards these.
	sources map[*trafficSource]struct{}
	past    Traffic // of the sources that have ended
}

// trafficSource is a session's counters, and what they said when they began to count for this disk.
type trafficSource struct {
	read  func() Traffic
	start Traffic
}

func (s *trafficSource) addTo(total *Traffic) {
	now := s.read()
	total.Reads += now.Reads - s.start.Reads
	total.Writes += now.Writes - s.start.Writes
	total.BytesRead += now.BytesRead - s.start.BytesRead
	total.BytesWritten += now.BytesWritten - s.start.BytesWritten
}

// CountTraffic credits the disk with what a session's counters gain from now until stop is called,
// which must happen once. Any goroutine may call read, which must not block.
func (d *Disk) CountTraffic(read func() Traffic) (stop func()) {
	u, source := d.logicalUnit, &trafficSource{read: read, start: read()}
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.statistics.sources == nil {
		u.statistics.sources = map[*trafficSource]struct{}{}
	}
	u.statistics.sources[source] = struct{}{}
	return func() {
		u.mu.Lock()
		defer u.mu.Unlock()
		source.addTo(&u.statistics.past)
		delete(u.statistics.sources, source)
	}
}

// traffic returns that of all sessions, those that have ended included.
func (u *logicalUnit) traffic() Traffic {
	u.mu.Lock()
	defer u.mu.Unlock()
	total := u.statistics.past
	for source := range u.statistics.sources {
		source.addTo(&total)
	}
	return total
}

// countFailure counts a command's sense if the storage, the server or the network is to blame for it.
func (s *statistics) countFailure(sense scsi.Sense) {
	switch {
	case sense.Code == scsi.CodeUnrecoveredReadError:
		s.readErrors.Add(1)
	case sense.Code == scsi.CodeWriteError:
		s.writeErrors.Add(1)
	case sense.Key == scsi.KeyHardwareError, sense.Key == scsi.KeyAbortedCommand, sense.Code == scsi.CodeSpaceAllocationFailed:
		s.otherErrors.Add(1)
	}
}
