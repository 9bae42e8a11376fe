package target

import (
	"context"
	"errors"
	"fmt"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
)

var errNoExportTarget = errors.New("no target takes exports; mark one for them")

// Export shows a disk from [Server.SetDisk] to a host from [Server.SetHost].
type Export struct {
	Host, Disk string
	// LUN is the host's own number for the disk. If the target's rules show the host a disk by that
	// number too, the export hides that one. [Server.RulesShowLUN] helps to avoid this.
	LUN      uint16
	ReadOnly bool
}

// Export adds an export, or changes whether it is read-only. It waits for the host's sessions as
// [Server.SetHost] does, and the host's other LUNs announce the new one with a unit attention. Once an export
// has become read-only, the host's writes have ended and are flushed.
func (s *Server) Export(ctx context.Context, e Export) error {
	var protected *disk
	err := s.changeHost(ctx, e.Host, func(h *host) (*host, error) {
		if err := s.checkExport(h, e); err != nil {
			return nil, err
		}
		added := s.added[e.Disk]
		if _, existed := added.luns[e.Host]; existed && e.ReadOnly {
			protected = added.disk
		}
		added.luns[e.Host] = e.LUN
		h.exports[e.LUN] = e
		return s.newHost(h.Host, h.exports), nil
	})
	if err != nil || protected == nil {
		return err
	}
	return s.onStorage(ctx, e.Disk, func(st *storage) error {
		st.queue.Volume().Fence()
		return st.queue.Flush()
	})
}

// checkExport returns the reason why an export cannot be made, if there is one. The caller holds the server's
// lock.
func (s *Server) checkExport(h *host, e Export) error {
	added := s.added[e.Disk]
	switch {
	case s.catalog.Load().exports == nil:
		return errNoExportTarget
	case h == nil:
		return fmt.Errorf("there is no host %q; add it first", e.Host)
	case added == nil:
		return fmt.Errorf("there is no disk %q to export; add it first", e.Disk)
	case e.LUN > scsi.MaxLUN:
		return fmt.Errorf("LUN %d is too high; use 0 to %d", e.LUN, scsi.MaxLUN)
	}
	if other, taken := h.exports[e.LUN]; taken && other.Disk != e.Disk {
		return fmt.Errorf("the host %q has the disk %q as LUN %d; choose another number", e.Host, other.Disk, e.LUN)
	}
	if number, exported := added.luns[e.Host]; exported && number != e.LUN {
		return fmt.Errorf("the host %q has the disk %q as LUN %d already; remove that export first", e.Host, e.Disk, number)
	}
	return nil
}

// Unexport takes a disk from a host, and returns nil only once no command of that host can touch the
// disk. If ctx ends first the host has lost the disk all the same, and another call waits again.
func (s *Server) Unexport(ctx context.Context, hostName, diskName string) error {
	err := s.changeHost(ctx, hostName, func(h *host) (*host, error) {
		added := s.added[diskName]
		if added == nil {
			return h, nil
		}
		number, exported := added.luns[hostName]
		if !exported {
			return h, nil
		}
		delete(added.luns, hostName)
		delete(h.exports, number)
		return s.newHost(h.Host, h.exports), nil
	})
	if err != nil {
		return err
	}
	err = s.onStorage(ctx, diskName, func(st *storage) error {
		st.queue.Volume().Fence()
		return nil
	})
	if errors.Is(err, ErrNoDisk) {
		return nil
	}
	return err
}

// ExportURLs returns a URL for each portal and transport, by which a host reaches the LUN of an export.
func (s *Server) ExportURLs(lun uint16) (urls []string) {
	c := s.catalog.Load()
	if c.exports != nil {
		for _, origin := range c.origins() {
			urls = append(urls, diskURL(origin, c.exports.Name, lun))
		}
	}
	return urls
}

// RulesShowLUN reports whether the rules of the target that has the exports may show a host a disk by this number.
func (s *Server) RulesShowLUN(h Host, lun uint16) bool {
	return s.catalog.Load().exports.mayShow(h, lun)
}

// mayShow reports whether any rule shows one of a host's initiator names a disk at a LUN. The target may be nil.
func (t *servedTarget) mayShow(h Host, lun uint16) bool {
	if t == nil {
		return false
	}
	for _, initiator := range h.Initiators {
		for g := range t.grantsNaming(initiator) {
			if g.entries[lun] != nil {
				return true
			}
		}
	}
	return false
}

// checkExports refuses a reload that would take exports from their hosts, or put a disk of its own
// behind one of their LUNs. It needs the server's lock.
func (s *Server) checkExports(old, next *catalog) error {
	for name := range next.disks {
		if s.added[name] != nil || s.changingDisks[name] != nil {
			return fmt.Errorf("the name %q is that of a disk which was added to the running server; choose another", name)
		}
	}
	moved := old.exports != nil && (next.exports == nil || iscsi.FoldName(next.exports.Name) != iscsi.FoldName(old.exports.Name))
	for _, h := range s.hosts {
		for number, e := range h.exports {
			if moved {
				return fmt.Errorf("the host %q has exports under %s; keep that as the target for exports, or remove them first", h.Name, old.exports.Name)
			}
			if next.exports.mayShow(h.Host, number) && !old.exports.mayShow(h.Host, number) {
				return fmt.Errorf("LUN %d of %s is the export of %q to the host %q; give the new disk another LUN or another target", number, next.exports.Name, e.Disk, h.Name)
			}
		}
	}
	return nil
}
