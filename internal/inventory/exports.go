package inventory

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target/api"
)

// export shows one image to one host. It is listed from when its record is stored until its host has been fenced.
// It is added and removed under the lock of its disk, which also guards served. Its record never changes.
type export struct {
	exportRecord
	served bool // Whether the server has it.
}

// exportIndex finds exports by image or by host. The inventory's mu guards it.
type exportIndex struct {
	byImage map[string]map[string]*export // And then by host.
	byHost  map[string]map[uint16]*export // And then by LUN.
}

func newExportIndex() exportIndex {
	return exportIndex{byImage: map[string]map[string]*export{}, byHost: map[string]map[uint16]*export{}}
}

func (x exportIndex) add(e *export) {
	put(x.byImage, e.Image, e.Host, e)
	put(x.byHost, e.Host, e.LUN, e)
}

func (x exportIndex) remove(e *export) {
	drop(x.byImage, e.Image, e.Host)
	drop(x.byHost, e.Host, e.LUN)
}

// put and drop change a map of maps, none of which is ever empty.
func put[K, L comparable, V any](m map[K]map[L]V, outer K, inner L, value V) {
	if m[outer] == nil {
		m[outer] = map[L]V{}
	}
	m[outer][inner] = value
}

func drop[K, L comparable, V any](m map[K]map[L]V, outer K, inner L) {
	delete(m[outer], inner)
	if len(m[outer]) == 0 {
		delete(m, outer)
	}
}

func sortedExports[K comparable](exports map[K]*export) []*export {
	return slices.SortedFunc(maps.Values(exports), compareExports)
}

func compareExports(a, b *export) int {
	return cmp.Or(cmp.Compare(a.Host, b.Host), cmp.Compare(a.LUN, b.LUN))
}

func (inv *Inventory) exportsOf(img *image) []*export {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	return sortedExports(inv.exports.byImage[img.id.String()])
}

func (inv *Inventory) exportsTo(host string) []*export {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	return sortedExports(inv.exports.byHost[host])
}

// findExport returns nil if there is none.
func (inv *Inventory) findExport(id pool.Image, host string) *export {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	return inv.exports.byImage[id.String()][host]
}

func (inv *Inventory) checkNotExported(img *image, verb string) error {
	var hosts []string
	for _, e := range inv.exportsOf(img) {
		hosts = append(hosts, e.Host)
	}
	if len(hosts) > 0 {
		return api.InUse.Errorf("the %s cannot be %s while it is exported to %s; remove its exports first", describe(img.id), verb, someOf(hosts))
	}
	return nil
}

// parseExport checks the two names of an export.
func (inv *Inventory) parseExport(disk, host string) (pool.Image, error) {
	id, err := parseImage(disk)
	if _, found := inv.fileDisk(disk); found {
		err = inv.checkOwnDisk(disk)
	}
	return id, cmp.Or(err, inv.checkOwnHost(host))
}

// AddExport shows a disk or a snapshot to a host, at a LUN that it chooses.
func (inv *Inventory) AddExport(ctx context.Context, wanted api.NewExport) (api.Export, error) {
	id, err := inv.parseExport(wanted.Disk, wanted.Host)
	if err != nil {
		return api.Export{}, err
	}
	wanted.ReadOnly = wanted.ReadOnly || id.Snapshot != ""
	wanted.Shared = wanted.Shared && !wanted.ReadOnly
	return changeDisk(ctx, inv, id.Disk, func(ctx context.Context) (api.Export, error) {
		img, err := inv.find(id)
		if err == nil {
			err = inv.checkExport(img, wanted)
		}
		if err != nil {
			return api.Export{}, err
		}
		e := inv.findExport(id, wanted.Host)
		switch {
		case e == nil:
			e, err = inv.addExport(ctx, img, wanted)
		case !e.served || img.open == nil:
			err = inv.serve(ctx, img)
		}
		if err != nil {
			return api.Export{}, err
		}
		return inv.view().export(e), nil
	})
}

func (inv *Inventory) checkExport(img *image, wanted api.NewExport) error {
	if h, err := inv.findHost(wanted.Host); h == nil {
		return cmp.Or(err, errNoHost(wanted.Host))
	}
	if e := inv.findExport(img.id, wanted.Host); e != nil {
		if e.ReadOnly != wanted.ReadOnly || e.Shared != wanted.Shared {
			return api.Exists.Errorf("the host %q has the %s already, with other access; remove that export first", e.Host, describe(img.id))
		}
		return nil
	}
	for _, e := range inv.exportsOf(img) {
		if !e.ReadOnly && !wanted.ReadOnly && !wanted.Shared {
			return api.InUse.Errorf("the host %q writes to the %s, and a second writer would ruin an ordinary filesystem; "+
				"remove that export first, or add --read-only, or add --shared if the hosts form a cluster", e.Host, describe(img.id))
		}
	}
	return nil
}

// addExport opens the image before it stores the export, so that an image which cannot be served gets none.
func (inv *Inventory) addExport(ctx context.Context, img *image, wanted api.NewExport) (e *export, err error) {
	isServed := img.open != nil && img.fault == nil
	err = inv.finishChanges(ctx, img)
	if err == nil {
		err = inv.openStorage(ctx, img)
	}
	if err == nil && !isServed {
		err = inv.announce(ctx, img)
	}
	if err == nil {
		e, err = inv.grant(ctx, img, wanted)
	}
	if err != nil {
		_ = inv.serve(inv.ctx, img) // This closes the image again, or has the pool's watcher retry.
		return nil, err
	}
	return e, inv.noteFault(img, nil)
}

// grant stores and serves an export of an image that the server has.
func (inv *Inventory) grant(ctx context.Context, img *image, wanted api.NewExport) (*export, error) {
	unlock, err := inv.lock(ctx, hostLock(wanted.Host))
	if err != nil {
		return nil, err
	}
	defer unlock()
	h, _ := inv.findHost(wanted.Host)
	if h == nil { // It has been removed while the image was being opened.
		return nil, errNoHost(wanted.Host)
	}
	e := &export{exportRecord: exportRecord{Host: h.Name, Image: img.record.Name, Serial: img.record.Serial, ReadOnly: wanted.ReadOnly, Shared: wanted.Shared}}
	if e.LUN, err = inv.chooseLUN(h); err != nil {
		return nil, err
	}
	if err := inv.store.add(e.exportRecord, live); err != nil {
		return nil, err
	}
	inv.mu.Lock()
	inv.exports.add(e)
	inv.mu.Unlock()
	if err := inv.serveExport(ctx, e); err != nil {
		return nil, api.Internal.Errorf("the export is stored, and the server keeps trying to serve it: %v", err)
	}
	return e, nil
}

// RemoveExport takes a disk or a snapshot from a host. It returns nil only once none of that host's commands
// can touch the disk. Until then the export is still listed, and no other change to the disk begins.
func (inv *Inventory) RemoveExport(ctx context.Context, disk, host string) error {
	id, err := inv.parseExport(disk, host)
	if err != nil {
		return err
	}
	_, err = change(ctx, inv, func(ctx context.Context) (nothing, error) {
		unlock, err := inv.lock(ctx, diskLock(id.Disk))
		if err != nil {
			return nothing{}, err
		}
		e := inv.findExport(id, host)
		if e == nil {
			unlock()
			return nothing{}, nil
		}
		err = inv.revoke(e)
		// Flush and close the disk in the background. That can take long, and the host is fenced already.
		inv.cleanUp(ctx, func() {
			defer unlock()
			if img, _ := inv.find(id); img != nil && len(inv.exportsOf(img)) == 0 {
				_ = inv.serve(inv.ctx, img) // The pool's watcher tries again.
			}
		})
		inv.running.Go(inv.forgetFreed)
		return nothing{}, err
	})
	return err
}

// revoke removes an export and fences its host. It does not need the host's lock, because while the export is
// listed, nobody can remove the host or reuse the LUN.
func (inv *Inventory) revoke(e *export) error {
	h, _ := inv.findHost(e.Host)
	freed := freedRecord(e.exportRecord, h)
	if err := inv.saveFreed(freed); err != nil {
		return err
	}
	if err := inv.server.Unexport(inv.ctx, e.Host, e.Image); err != nil { // It fails only when the server stops.
		return err
	}
	inv.mu.Lock()
	defer inv.mu.Unlock()
	inv.exports.remove(e)
	inv.freed.add(freed)
	return nil
}

// Exports lists the exports, by host and LUN.
func (inv *Inventory) Exports(context.Context) ([]api.Export, error) {
	var all []*export
	inv.mu.Lock()
	for _, exports := range inv.exports.byHost {
		all = slices.AppendSeq(all, maps.Values(exports))
	}
	inv.mu.Unlock()
	slices.SortFunc(all, compareExports)
	return inv.view().exports(all), nil
}
