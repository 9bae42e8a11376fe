package migrate

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/goiser/goiser/internal/config"
)

type gotgtConfig struct {
	Storages []gotgtStorage `json:"storages"`
	Portals  []struct {
		ID      int    `json:"id"`
		Address string `json:"portal"`
	} `json:"iscsiportals"`
	Targets map[string]struct {
		Groups map[string][]int  `json:"tpgts"`
		LUNs   map[string]uint64 `json:"luns"`
	} `json:"iscsitargets"`
}

type gotgtStorage struct {
	ID         uint64 `json:"deviceID"`
	Path       string `json:"path"`
	Online     bool   `json:"online"`
	BlockShift uint8  `json:"blockShift"`
}

func (im *importer) readGotgt(text string) error {
	var gotgt gotgtConfig
	if err := im.decodeJSON(text, &gotgt); err != nil {
		return err
	}
	if len(gotgt.Targets) == 0 {
		return im.unknownFormat()
	}
	addresses, storages := make(map[int]string), make(map[uint64]gotgtStorage)
	for _, portal := range gotgt.Portals {
		addresses[portal.ID] = strings.TrimSpace(portal.Address)
	}
	for _, storage := range gotgt.Storages {
		storages[storage.ID] = storage
	}
	for _, name := range slices.Sorted(maps.Keys(gotgt.Targets)) {
		t := gotgt.Targets[name]
		e := export{name: name, grants: []grant{{Rule: config.Rule{Initiator: config.Anyone}}}}
		for _, text := range slices.Sorted(maps.Keys(t.Groups)) {
			if tag, err := strconv.Atoi(text); err == nil {
				im.noteTag(name, tag)
			}
		}
		for _, id := range slices.Sorted(slices.Values(slices.Concat(slices.Collect(maps.Values(t.Groups))...))) {
			if portal, err := netip.ParseAddrPort(addresses[id]); err == nil {
				e.portals = append(e.portals, portal)
			} else {
				im.note("%s: portal %d is left out, as %q is not an IP address and a port", name, id, addresses[id])
			}
		}
		for _, number := range slices.Sorted(maps.Keys(t.LUNs)) {
			lun, err := strconv.Atoi(strings.TrimSpace(number))
			if storage := storages[t.LUNs[number]]; err == nil && storage.Online {
				e.disks = append(e.disks, im.gotgtDisk(lun, storage))
			} else {
				im.note("%s LUN %s: left out, as its number is wrong, or its storage undefined or not online", name, number)
			}
		}
		im.exports = append(im.exports, e)
	}
	im.note("gotgt admits everyone, and so does this file; narrow its allow rules")
	im.note("gotgt listens on every address, and this file only on the portals that it named")
	return nil
}

func (im *importer) gotgtDisk(lun int, storage gotgtStorage) config.Disk {
	const localNAA = 3 << 60
	disk := config.Disk{
		LUN:    &lun,
		Serial: fmt.Sprintf("gotgt-%-30d", storage.ID),
		NAA:    fmt.Sprintf("%016x", storage.ID|localNAA),
	}
	switch store, path, _ := strings.Cut(storage.Path, ":"); strings.ToLower(store) {
	case "file":
		disk.Path = im.filePath(path)
	case "ceph-rbd":
		disk.Path = "rbd:" + path
	default:
		disk.Path = "gotgt:" + storage.Path
		im.note("%q: needs a build of iser-target that has gotgt's store %q", storage.Path, store)
	}
	if shift := storage.BlockShift; shift != 0 && shift != 9 {
		disk.BlockSize = fmt.Sprint(uint64(1) << shift)
	}
	const blocksPerPhysical = 8 // gotgt reports this for every disk.
	setPhysicalBlock(&disk, logicalBlockOf(disk)*blocksPerPhysical)
	return disk
}
