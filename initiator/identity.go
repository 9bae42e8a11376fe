package initiator

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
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
			worldwide = append(worldwide, text)
			if kind == naa && len(text) > len(d.NAA) {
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

// firstIdentity is the identity of the first disk that any of a queue's paths found. Any goroutine may use it.
type firstIdentity struct{ first atomic.Pointer[identity] }

// check fails unless a path has found that same disk.
func (f *firstIdentity) check(found identity, multipath bool) error {
	if found == (identity{}) && multipath {
		return fmt.Errorf("%w for certain: it has no serial or name to compare paths by; give it one, or use one path", ErrIdentityChanged)
	}
	f.first.CompareAndSwap(nil, &found)
	if first := *f.first.Load(); found != first {
		return differentDisk(found, first)
	}
	return nil
}

// checkGeometry fails unless a path has found the same block size and, with sizeToo, the same size. Some
// targets give different disks the same names, so the sizes must agree while the queue opens. Later they may
// differ, because the disk may have been resized.
func (d *description) checkGeometry(found *description, sizeToo bool) error {
	if found.BlockSize == d.BlockSize && (!sizeToo || found.Size == d.Size) {
		return nil
	}
	const geometry = "%d bytes in blocks of %d"
	return differentDisk(fmt.Sprintf(geometry, found.Size, found.BlockSize), fmt.Sprintf(geometry, d.Size, d.BlockSize))
}

func differentDisk(found, first any) error {
	return fmt.Errorf("%w: this has %v, and the one opened has %v; check the URLs and what the target serves", ErrIdentityChanged, found, first)
}
