package initiator

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
)

// identity is what tells a disk from every other.
type identity struct {
	serial string
	names  string // Its worldwide names or, without any, its other designators.
}

func (id identity) String() string {
	return fmt.Sprintf("serial %.64q, name %.80q", id.serial, id.names)
}

// readDesignators takes the disk's names and the port's numbers from the device identification page.
func (d *description) readDesignators(b []byte) {
	const (
		headerSize                                = 4
		ofDisk, ofPort                            = 0x00, 0x10
		eui, naa, relativePort, group, unitsGroup = 0x2, 0x3, 0x4, 0x5, 0x6
	)
	var worldwide, others []string
	for ; len(b) >= headerSize && len(b) >= headerSize+int(b[3]); b = b[headerSize+int(b[3]):] {
		association, kind, value := b[1]&0x30, b[1]&0x0f, b[headerSize:headerSize+int(b[3])]
		text := hex.EncodeToString(value)
		switch {
		case association == ofPort && kind == relativePort:
			d.relativePort = binary.BigEndian.Uint16(padded(value, 4)[2:])
		case association == ofPort && kind == group:
			d.group = binary.BigEndian.Uint16(padded(value, 4)[2:])
		case association != ofDisk || kind == unitsGroup:
		case kind == naa || kind == eui:
			if worldwide = append(worldwide, text); kind == naa && len(text) > len(d.NAA) {
				d.NAA = text
			}
		default:
			others = append(others, text)
		}
	}
	slices.Sort(worldwide)
	slices.Sort(others)
	d.identity = identity{serial: d.Serial, names: cmp.Or(strings.Join(worldwide, ","), strings.Join(others, ","))}
}

// checkIdentity compares a disk with the first that any path found.
func (q *Queue) checkIdentity(found identity) error {
	if found == (identity{}) && len(q.options.Paths) > 0 {
		return fmt.Errorf("%w for certain: it has no serial or name to compare paths by; give it one, or use one path", ErrIdentityChanged)
	}
	q.identity.CompareAndSwap(nil, &found)
	if first := *q.identity.Load(); found != first {
		return differentDisk(found, first)
	}
	return nil
}

// checkShape compares what else must agree. Some targets give different disks the same names, so at
// first even the sizes must; later the disk may have been resized.
func (d *description) checkShape(found *description, sizeToo bool) error {
	if found.BlockSize == d.BlockSize && (!sizeToo || found.Size == d.Size) {
		return nil
	}
	const shape = "%d bytes in blocks of %d"
	return differentDisk(fmt.Sprintf(shape, found.Size, found.BlockSize), fmt.Sprintf(shape, d.Size, d.BlockSize))
}

func differentDisk(found, first any) error {
	return fmt.Errorf("%w: this has %v, and the one opened has %v; check the URLs and what the target serves", ErrIdentityChanged, found, first)
}
