package inventory

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

// A host may keep its device for a LUN that it has lost, and would then write its cached blocks to whatever
// disk comes to have that number. So a freed LUN is remembered, for the host's name and for each of its
// initiator names, and is handed out again as late as can be.

const (
	// plainLUNs is how many LUNs all initiators number alike. Higher ones are used only when those run out.
	plainLUNs = 255
	// reuseAfter is how long a freed LUN is passed over, unless the host has no other left.
	reuseAfter = 24 * time.Hour
	// freedRetention is how long a freed LUN is remembered, so that the records of removed hosts do not pile up.
	freedRetention = 30 * 24 * time.Hour
)

// freedLUNs has when each LUN was last freed. The inventory's mu guards it.
type freedLUNs struct {
	byHost      map[string]map[uint16]time.Time
	byInitiator map[string]map[uint16]time.Time // By folded name.
	// forAll has the LUNs of the configuration that a reload may have taken from some host. They count for every host.
	forAll map[uint16]time.Time
	swept  time.Time // When forgetFreed last looked.
}

func newFreedLUNs() freedLUNs {
	return freedLUNs{byHost: map[string]map[uint16]time.Time{}, byInitiator: map[string]map[uint16]time.Time{}, forAll: map[uint16]time.Time{}}
}

func (f freedLUNs) add(r exportRecord) {
	put(f.byHost, r.Host, r.LUN, r.Freed)
	for _, name := range r.Initiators {
		name = iscsi.FoldName(name)
		put(f.byInitiator, name, r.LUN, latest(r.Freed, f.byInitiator[name][r.LUN]))
	}
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// freedRecord returns the record that takes the place of an export's. The host may be nil.
func freedRecord(e exportRecord, h *hostRecord) exportRecord {
	return exportRecord{Host: e.Host, LUN: e.LUN, Freed: time.Now().UTC(), Initiators: h.foldedInitiators()}
}

// saveFreed removes an export durably, even from a state directory that is too full for the new record.
func (inv *Inventory) saveFreed(r exportRecord) error {
	if inv.store.save(r, live) == nil {
		return nil
	}
	return inv.store.remove(r.id(), live)
}

// forgetFreed forgets the LUNs that were freed more than freedRetention ago. It does so at most once in reuseAfter.
func (inv *Inventory) forgetFreed() {
	var hosts []string
	inv.mu.Lock()
	if time.Since(inv.freed.swept) >= reuseAfter {
		inv.freed.swept, hosts = time.Now(), slices.Collect(maps.Keys(inv.freed.byHost))
		for name, luns := range inv.freed.byInitiator {
			for lun, freed := range luns {
				if time.Since(freed) > freedRetention {
					drop(inv.freed.byInitiator, name, lun)
				}
			}
		}
	}
	inv.mu.Unlock()
	for _, host := range hosts {
		inv.forgetFreedOf(host)
	}
}

// forgetFreedOf does that for one host. If a change holds the host's lock, it leaves the host for the next time.
func (inv *Inventory) forgetFreedOf(host string) {
	unlock := inv.locks.TryLock(hostLock(host))
	if unlock == nil {
		return
	}
	defer unlock()
	var unused []uint16
	inv.mu.Lock()
	for lun, freed := range inv.freed.byHost[host] {
		if time.Since(freed) > freedRetention && inv.exports.byHost[host][lun] == nil {
			drop(inv.freed.byHost, host, lun)
			unused = append(unused, lun)
		}
	}
	inv.mu.Unlock()
	for _, lun := range unused {
		_ = inv.store.remove(exportID(host, lun), live) // It does no harm if it stays.
	}
}

// checkFreedLUNs refuses a configuration that would show a session a disk behind a LUN which has been freed
// since its login. The caller holds mu.
func (inv *Inventory) checkFreedLUNs(next fileObjects, sessions []target.SessionStatus) error {
	for _, s := range sessions {
		if iscsi.FoldName(s.Target) != iscsi.FoldName(next.exportTarget.Name) {
			continue
		}
		for lun, freed := range inv.freed.byInitiator[iscsi.FoldName(s.Initiator)] {
			if freed.After(s.Since) && next.mayShow(s.Initiator, lun) && !inv.file.mayShow(s.Initiator, lun) {
				return fmt.Errorf("%w: %s has had an export as LUN %d of %s, and may still have its device. "+
					"Give the new disk another LUN, or log the host out first, or run `iser-target reload --force`", target.ErrLUNInUse, s.Initiator, lun, s.Target)
			}
		}
	}
	return nil
}

// chooseLUN returns the LUN for a host's next export. The caller holds the host's lock.
func (inv *Inventory) chooseLUN(h *hostRecord) (uint16, error) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	served, taken := h.served(), inv.exports.byHost[h.Name]
	histories := []map[uint16]time.Time{inv.freed.forAll, inv.freed.byHost[h.Name]}
	for _, name := range h.foldedInitiators() {
		histories = append(histories, inv.freed.byInitiator[name])
	}
	lun, found := pickLUN(time.Now(), func(lun uint16) (freed time.Time, usable bool) {
		if taken[lun] != nil || len(inv.unreadable) > 0 && inv.unreadable[exportID(h.Name, lun)] != nil {
			return freed, false
		}
		// During a reload the server may have either configuration, so it may just have shown or freed this LUN.
		if inv.nextFile != nil && (inv.file.luns[lun] || inv.nextFile.luns[lun]) {
			return freed, false
		}
		for _, history := range histories {
			freed = latest(freed, history[lun])
		}
		return freed, !inv.file.luns[lun] || !inv.server.RulesShowLUN(served, lun) // That takes no lock.
	})
	if !found {
		return 0, api.TooLarge.Errorf("the host %q has all %d LUNs; remove some of its exports first", h.Name, scsi.MaxLUN+1)
	}
	return lun, nil
}

// pickLUN returns a usable LUN that was never freed, or else the one that was freed longest ago. It stays below
// plainLUNs if a LUN there has been free for reuseAfter. look returns the zero time for a LUN that was never
// freed.
func pickLUN(now time.Time, look func(lun uint16) (freed time.Time, usable bool)) (best uint16, found bool) {
	var oldest time.Time
	for lun := range uint16(scsi.MaxLUN + 1) {
		if freed, usable := look(lun); usable && (!found || freed.Before(oldest)) {
			best, oldest, found = lun, freed, true
		}
		if found && (oldest.IsZero() || lun >= plainLUNs-1 && now.Sub(oldest) >= reuseAfter) {
			break
		}
	}
	return best, found
}
