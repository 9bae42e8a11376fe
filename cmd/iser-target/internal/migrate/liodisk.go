package migrate

import (
	"errors"
	"fmt"
	"strings"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
)

func (im *importer) lioDisk(object lioObject) (config.Disk, error) {
	disk := config.Disk{ReadOnly: object.ReadOnly}
	size := cli.Size(object.Size).String()
	switch fold(object.Plugin) {
	case "block":
		disk.Path = im.filePath(object.Path)
	case "fileio":
		disk.Path = im.filePath(object.Path)
		if object.Size != 0 {
			disk.Size = size // LIO serves this size, even from a shorter file.
		}
		if file := statStorage(disk.Path); object.Size != 0 && file.size > object.Size {
			im.note("%s: its capacity grows from %d to %d bytes, as the whole file is served", object.path(), object.Size, file.size)
		}
		if !object.WriteBack {
			im.note("%s: writes are now cached until an initiator flushes them; the disk tells it so", object.path())
		}
	case "ramdisk":
		disk.Path = "memory:" + size
		if object.Null {
			disk.Path = "null:" + size
		}
	case "":
		return disk, errors.New("the file does not define it")
	default:
		return disk, fmt.Errorf("there is no backend like %q", object.Plugin)
	}
	disk.Serial = object.Serial
	if disk.Serial != "" {
		disk.NAA = lioNAA(disk.Serial)
	} else {
		im.note("%s: gets a new identity, as the file gives it none", object.path())
	}
	im.lioBlockSizes(&disk, object)
	im.noteLIOAttributes(object)
	return disk, nil
}

// lioBlockSizes sets the block sizes that LIO would report. Only LIO's block backend has physical blocks larger
// than its logical ones, and their ratio is that of the underlying device.
func (im *importer) lioBlockSizes(disk *config.Disk, object lioObject) {
	var device storageInfo
	block, onDevice := int64(object.Attributes.BlockSize), fold(object.Plugin) == "block"
	if onDevice {
		device = statStorage(disk.Path)
	}
	if block == 0 {
		block = max(device.logicalBlock, defaultBlockSize)
	}
	if block != defaultBlockSize || disk.Serial == "" { // A disk without an identity would take its device's size.
		disk.BlockSize = fmt.Sprint(block)
	}
	switch {
	case !onDevice:
		setPhysicalBlock(disk, 0)
	case device.logicalBlock == 0 || device.physicalBlock == 0:
		im.noteUnknownPhysicalBlock(object.path(), "LIO took it from the device, which is not on this machine")
	default:
		setPhysicalBlock(disk, block*(device.physicalBlock/device.logicalBlock))
	}
}

// noteLIOAttributes names the settings that an initiator can see, and that an administrator has changed.
func (im *importer) noteLIOAttributes(object lioObject) {
	a := object.Attributes
	for _, each := range []struct {
		set    bool
		change string
	}{
		{a.Protection != 0, "its protection information is not carried over"},
		{len(object.ALUA) > 1, "its ALUA groups are not carried over; every path is active"},
		{len(object.ALUA) == 1 && object.ALUA[0].State != 0, "its ALUA state is not carried over; every path is active"},
		{!onByDefault(a.Reservations), "now has reservations, which emulate_pr turned off"},
		{!onByDefault(a.CompareAndWrite), "now has COMPARE AND WRITE, which emulate_caw turned off"},
		{!onByDefault(a.ExtendedCopy), "now has EXTENDED COPY, which emulate_3pc turned off"},
		{a.AlwaysPersist != 0, "its reservations now outlive a restart only if the initiator asks, as force_pr_aptpl is not carried over"},
		{a.UnmapZeroes != 0, "unmap_zeroes_data is not carried over; a file promises zeros after UNMAP, and a device does not"},
	} {
		if each.set {
			im.note("%s: %s", object.path(), each.change)
		}
	}
}

// lioNAA is format 6, LIO's company ID, and the serial number's first 25 hex digits.
func lioNAA(serial string) string {
	digits := strings.Map(func(r rune) rune {
		if strings.ContainsRune(hexDigits, r) {
			return r
		}
		return -1
	}, strings.ToLower(serial))
	return ("6001405" + digits + strings.Repeat("0", 25))[:32]
}

const hexDigits = "0123456789abcdef"
