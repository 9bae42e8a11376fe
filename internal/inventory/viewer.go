package inventory

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

// healthIdle is the health of a disk that is closed because it has no exports.
const healthIdle = "idle"

// viewer turns the inventory's objects into the API's types. Use one for all the objects of an answer.
type viewer struct {
	inv        *Inventory
	targetName string
	// urlsOfLUN0 asks the server once. For a portal on 0.0.0.0 that reads all addresses of the machine, which is too
	// slow to do for each of thousands of exports.
	urlsOfLUN0 func() []string
}

func (inv *Inventory) view() viewer {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	return viewer{
		inv: inv, targetName: inv.file.exportTarget.Name,
		urlsOfLUN0: sync.OnceValue(func() []string { return inv.server.ExportURLs(0) }),
	}
}

func (v viewer) disk(img *image, warnings ...string) api.Disk {
	v.inv.mu.Lock()
	r, cause := img.record, img.cause()
	v.inv.mu.Unlock()
	view := api.Disk{
		Name: r.Name, Owner: api.OwnerAPI, Pool: r.Pool, Size: r.Size, BlockSize: r.BlockSize, Serial: r.Serial, NAA: r.NAA,
		From: r.From, Created: r.Created, Limit: api.Limit(r.Limit), Health: healthIdle, Exports: v.exports(v.inv.exportsOf(img)), Warnings: warnings,
	}
	if status, served := v.inv.server.DiskStatus(r.Name); served {
		view.Health, view.Reason = string(status.Health), status.Reason
	}
	if cause != nil && (view.Health == healthIdle || view.Health == string(target.HealthMissing)) {
		view.Health, view.Reason = string(target.HealthMissing), cause.Error()
	}
	return view
}

func (v viewer) fileDisk(entry target.Disk, warnings ...string) api.Disk {
	status, _ := v.inv.server.DiskStatus(entry.Name) // A reload may just have removed it.
	view := api.Disk{
		Name: entry.Name, Owner: api.OwnerFile, Size: status.Size, BlockSize: status.BlockSize, Serial: status.Serial, NAA: status.NAA,
		Limit: api.Limit(entry.Limit), Health: string(cmp.Or(status.Health, target.HealthMissing)), Reason: status.Reason, Exports: []api.Export{}, Warnings: warnings,
	}
	if fault := v.inv.fileDisks.Fault(entry.Name); fault != nil && status.Health == target.HealthMissing {
		view.Reason = fault.Error()
	}
	return view
}

func (v viewer) snapshot(img *image) api.Snapshot {
	v.inv.mu.Lock()
	r := img.record
	v.inv.mu.Unlock()
	return api.Snapshot{Name: r.Name, Disk: img.id.Disk, Pool: r.Pool, Size: r.Size, Created: r.Created, Exports: v.exports(v.inv.exportsOf(img))}
}

func (v viewer) host(h *hostRecord) api.Host {
	return api.Host{
		Name: h.Name, Owner: api.OwnerAPI, Initiators: slices.Clone(h.Initiators), Networks: append([]netip.Prefix{}, h.Networks...),
		CHAPUser: h.CHAP.User, MutualCHAPUser: h.MutualCHAP.User, AcceptsPreviousSecret: h.PreviousCHAP.User != "",
		Limit: api.Limit(h.Limit), Exports: v.exports(v.inv.exportsTo(h.Name)),
	}
}

func (v viewer) exports(exports []*export) []api.Export {
	views := make([]api.Export, len(exports))
	for i, e := range exports {
		views[i] = v.export(e)
	}
	return views
}

func (v viewer) export(e *export) api.Export {
	view := api.Export{Disk: e.Image, Host: e.Host, Target: v.targetName, LUN: e.LUN, ReadOnly: e.ReadOnly, Shared: e.Shared, URLs: []string{}}
	for _, url := range v.urlsOfLUN0() {
		view.URLs = append(view.URLs, strings.TrimSuffix(url, "0")+strconv.Itoa(int(e.LUN)))
	}
	return view
}
