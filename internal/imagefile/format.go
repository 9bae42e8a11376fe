package imagefile

import (
	"errors"
	"io"
	"strings"
)

// Format is the format of an image, as qemu-img names it.
type Format string

// The formats. Raw stands for anything that is none of the others.
const (
	Raw   Format = "raw"
	QCOW  Format = "qcow"
	QCOW2 Format = "qcow2"
	VHDX  Format = "vhdx"
	VMDK  Format = "vmdk"
)

// signatures are what images start with. The first that matches decides.
var signatures = []struct {
	prefix string
	format Format
}{
	{"QFI\xfb\x00\x00\x00\x01", QCOW},
	{"QFI\xfb", QCOW2},
	{"vhdxfile", VHDX},
	{"KDMV", VMDK},                             // A sparse or stream-optimised extent.
	{"COWD", VMDK},                             // A sparse extent of ESXi's.
	{"\xbe\xba\xfe\xca\x00\x00\x00\x00", VMDK}, // An SEsparse extent, which later versions of ESXi make.
	{"# Disk DescriptorFile", VMDK},            // The text that names the extents. A flat extent is raw.
}

// Probe returns the format that the first bytes of a file indicate. An initiator can write any header to its disk,
// so never probe a file that has been served before.
func Probe(file io.ReaderAt) (Format, error) {
	var start [32]byte
	n, err := file.ReadAt(start[:], 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return "", err
	}
	for _, s := range signatures {
		if strings.HasPrefix(string(start[:n]), s.prefix) {
			return s.format, nil
		}
	}
	return Raw, nil
}
