package migrate

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/goiser/goiser/internal/config"
)

// tgtFieldLength is the length of tgt's serial number, and the most that it keeps of a scsi_id.
const tgtFieldLength = 36

// tgtStore is a backing-store or a direct-store.
type tgtStore struct {
	kind, path string
	// options are its own, its target's, and those within params.
	options map[string]string
}

// disks numbers the stores that have no lun from 1, in the order of their paths.
func (t tgtImporter) disks(name string, tid int, target *section) (disks []config.Disk) {
	stores := tgtStores(target)
	taken := make(map[string]bool)
	for _, store := range stores {
		taken[store.options["lun"]] = true
	}
	next := 1
	for i, store := range stores {
		number := store.take("lun")
		if number == "" {
			for taken[strconv.Itoa(next)] {
				next++
			}
			number, next = strconv.Itoa(next), next+1
			if _, err := os.Stat(store.path); err != nil && i+1 < len(stores) && store.options["bs-type"] != "rbd" {
				t.note("%s: %q is not on this machine; if tgt lacked it too, the LUNs after %s had lower numbers and other identities", name, store.path, number)
			}
		}
		where := name + " LUN " + number
		lun, err := strconv.Atoi(number)
		if err != nil {
			t.note("%s: left out, as that is not a number", where)
			continue
		}
		disk, err := t.disk(where, store)
		if err != nil {
			t.note("%s: %q is left out: %v", where, store.path, err)
			continue
		}
		disk.LUN = &lun
		disk.Serial = fmt.Sprintf("%*s", tgtFieldLength, cmp.Or(store.take("scsi_sn"), fmt.Sprintf("beaf%d%d", tid, lun)))
		disk.NAA = tgtNAA(cmp.Or(store.take("scsi_id"), fmt.Sprintf("IET     %04x%04x", tid, lun)))
		if len(store.options) > 0 {
			t.note("%s: not carried over: %s", where, strings.Join(slices.Sorted(maps.Keys(store.options)), ", "))
		}
		disks = append(disks, disk)
	}
	return disks
}

func tgtStores(target *section) (stores []tgtStore) {
	// A target's block-size is not among these: tgt-admin reads only a store's own.
	inherited := newSection()
	for _, option := range []string{"lun", "scsi_id", "scsi_sn", "readonly", "online", "device-type", "bs-type", "bsopts", "bsoflags", "lbppbe", "params"} {
		inherited.values[option] = target.take(option)
	}
	for _, kind := range []string{"backing-store", "direct-store"} {
		for _, path := range target.take(kind) {
			target.block(kind, path)
		}
		for _, path := range slices.Sorted(maps.Keys(target.blocks[kind])) {
			store, own := tgtStore{kind, path, make(map[string]string)}, target.blocks[kind][path]
			for _, s := range []*section{inherited, own} {
				for option, values := range s.values {
					if option != "params" && values != nil {
						store.options[option] = values[0]
					}
				}
			}
			store.addParams(slices.Concat(own.values["params"], inherited.values["params"]))
			stores = append(stores, store)
		}
		delete(target.blocks, kind)
	}
	return stores
}

func (s tgtStore) addParams(lists []string) {
	for _, list := range lists {
		for param := range strings.SplitSeq(list, ",") {
			key, value, _ := strings.Cut(param, "=")
			s.options[strings.ToLower(strings.TrimSpace(key))] = strings.TrimSpace(value)
		}
		if strings.Contains(list, "readonly=1") {
			s.options["readonly"] = "1"
		}
	}
}

func (s tgtStore) take(option string) string {
	defer delete(s.options, option)
	return s.options[option]
}

func isOff(value string) bool {
	return slices.Contains([]string{"0", "no", "off", "false"}, strings.ToLower(value))
}

func (t tgtImporter) disk(where string, store tgtStore) (disk config.Disk, err error) {
	if kind := strings.ToLower(store.take("device-type")); kind != "" && kind != "disk" {
		return disk, fmt.Errorf("its device-type is %q, and only disks are served", kind)
	}
	if isOff(store.take("online")) {
		return disk, errors.New("it is offline")
	}
	switch kind := strings.ToLower(store.take("bs-type")); kind {
	case "", "rdwr", "aio", "mmap":
		disk.Path = t.filePath(store.path)
		if strings.EqualFold(store.options["bsoflags"], "direct") {
			disk.Direct = store.take("bsoflags") != ""
		}
	case "rbd":
		disk.Path = "rbd:" + store.path
		if !strings.Contains(store.path, "/") {
			disk.Path = "rbd:rbd/" + store.path
		}
		for option := range strings.SplitSeq(strings.Trim(store.take("bsopts"), `'"`), ";") {
			switch key, value, _ := strings.Cut(strings.TrimSpace(option), "="); key {
			case "conf":
				disk.CephConfig = t.filePath(value)
			case "id":
				disk.CephUser = value
			case "":
			default:
				store.options["bsopts "+key] = value
			}
		}
	default:
		return disk, fmt.Errorf("there is no backend like %q", kind)
	}
	_, hasReadOnly := store.options["readonly"]
	disk.ReadOnly = !isOff(store.take("readonly")) && hasReadOnly
	disk.BlockSize = store.take("block-size")
	if store.kind == "direct-store" && (store.options["scsi_sn"] == "" || disk.BlockSize == "") {
		t.note("%s: tgt took the serial number and block size from the device; set serial and block_size to what sg_inq and sg_readcap show", where)
	}
	t.physicalBlock(where, &disk, store)
	return disk, nil
}

// physicalBlock follows tgt. Without lbppbe, a physical block is a file's preferred size for I/O, and on
// a device it is a logical block.
func (t tgtImporter) physicalBlock(where string, disk *config.Disk, store tgtStore) {
	if exponent, err := strconv.ParseUint(store.options["lbppbe"], 10, 4); err == nil {
		store.take("lbppbe")
		setPhysicalBlock(disk, logicalBlockOf(*disk)<<exponent)
		return
	}
	kind, _ := config.SplitPath(disk.Path)
	switch storage := statStorage(disk.Path); {
	case kind == config.RBD:
		t.noteUnknownPhysicalBlock(where, "tgt took it from the size of the image's objects")
	case store.kind == "direct-store":
		t.noteUnknownPhysicalBlock(where, "tgt took it from the device")
	case storage.isFile || storage.isDevice:
		setPhysicalBlock(disk, storage.preferredIO)
	default:
		t.noteUnknownPhysicalBlock(where, "tgt took it from the file, which is not on this machine")
	}
}

// tgtNAA is format 6, then a hex digit for each of the last characters of the scsi_id: the
// character itself if it is one, and otherwise 0.
func tgtNAA(id string) string {
	digits := []byte(strings.Repeat("0", 31))
	for _, c := range []byte(id[:min(len(id), tgtFieldLength)]) {
		digit, _ := strconv.ParseUint(string(c), 16, 4)
		digits = append(digits, hexDigits[digit])
	}
	return "6" + string(digits[len(digits)-31:])
}
