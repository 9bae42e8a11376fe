package ublk

import (
	"errors"
	"fmt"
	"hash/fnv"
	"math/bits"
	"os"
	"path/filepath"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator/blockdev/internal/block"
)

const (
	charClass = "/sys/class/ublk-char/"

	// maxRange bounds a discard or a write of zeroes, so that none keeps its tag for long.
	maxRange = 1 << 30
	// deleteTimeout bounds the wait for the last user of a deleted device to close it. After that the device
	// is gone all the same, and only its number stays taken.
	deleteTimeout = 2 * time.Second
)

// Device is the driver's record of a device, which outlives its server.
type Device struct {
	driver driver
	info   deviceInfo
}

// Check says why there can be no ublk device here, if so.
func Check() error {
	_, err := findDriver()
	return err
}

func hash(label string) uint64 {
	h := fnv.New64a()
	h.Write([]byte(label))
	return h.Sum64()
}

// Find returns the device with the given label, or nil.
func Find(label string) (*Device, error) {
	dirs, _ := filepath.Glob(charClass + "ublkc*")
	if len(dirs) == 0 || unix.Access(controlPath, unix.F_OK) != nil {
		return nil, nil
	}
	driver, err := findDriver()
	if err != nil {
		return nil, err
	}
	for _, dir := range dirs {
		var id uint32
		_, _ = fmt.Sscanf(filepath.Base(dir), "ublkc%d", &id)
		d := &Device{driver: driver}
		if err := exchange(driver, cmdGetInfo, id, &d.info); err != nil && !errors.Is(err, unix.ENODEV) {
			return nil, fmt.Errorf("examine ublk device %d: %w", id, err)
		}
		if d.info.label == hash(label) {
			return d, nil
		}
	}
	return nil, nil
}

func add(label string, geometry block.Geometry, layout block.QueueLayout) (*Device, error) {
	driver, err := findDriver()
	if err != nil {
		return nil, err
	}
	// The driver drops the features that it lacks.
	d := &Device{driver: driver, info: deviceInfo{
		queues: uint16(layout.Queues), depth: uint16(layout.Depth), bufferSize: uint32(layout.BufferSize), id: anyDevice,
		features: featureRecovery | featureReissue | featureUpdateSize, label: hash(label),
	}}
	if err := exchange(driver, cmdAdd, anyDevice, &d.info); err != nil {
		return nil, fmt.Errorf("add a ublk device: %w", err)
	}
	if err := exchange(driver, cmdSetParams, d.info.id, paramsOf(geometry, layout)); err != nil {
		return nil, errors.Join(fmt.Errorf("describe a disk with blocks of %d bytes to ublk: %w", geometry.BlockSize, err), d.Remove())
	}
	return d, nil
}

func paramsOf(g block.Geometry, layout block.QueueLayout) *params {
	shift := func(size int) uint8 { return uint8(bits.TrailingZeros(uint(size))) }
	p := &params{
		length: uint32(unsafe.Sizeof(params{})), parts: hasBasic | hasDiscard,
		attributes:   attributeVolatileCache | attributeFUA,
		logicalShift: shift(g.BlockSize), physicalShift: shift(g.PhysicalBlockSize), minimumShift: shift(g.PhysicalBlockSize),
		optimalShift: shift(g.PhysicalBlockSize),
		maxSectors:   uint32(layout.BufferSize >> sectorShift), sectors: uint64(g.Size >> sectorShift),
		discardGranularity: uint32(g.DiscardSize), maxDiscardSegments: 1,
	}
	if g.Discards {
		p.maxDiscardSectors = maxRange >> sectorShift
	}
	if g.Rotational {
		p.attributes |= attributeRotational
	}
	if g.Zeroes {
		p.maxZeroesSectors = maxRange >> sectorShift
	}
	if g.ReadOnly {
		p.attributes |= attributeReadOnly
	}
	return p
}

// Path returns the block device's path.
func (d *Device) Path() string { return fmt.Sprintf("/dev/ublkb%d", d.info.id) }

// QueueLayout returns what the device was made with.
func (d *Device) QueueLayout() block.QueueLayout {
	return block.QueueLayout{Queues: int(d.info.queues), Depth: int(d.info.depth), BufferSize: int(d.info.bufferSize)}
}

// Resumable reports whether the block device waits for a new server when it loses one.
func (d *Device) Resumable() bool {
	return d.info.state != stateDead && d.info.features&featureReissue != 0
}

// check returns the device's size. It fails if the device no longer fits the disk.
func (d *Device) check(g block.Geometry) (size int64, err error) {
	p := &params{length: uint32(unsafe.Sizeof(params{}))}
	if err := exchange(d.driver, cmdGetParams, d.info.id, p); err != nil {
		return 0, fmt.Errorf("examine %s: %w", d.Path(), err)
	}
	size = int64(p.sectors) << sectorShift
	if 1<<p.logicalShift != g.BlockSize || size > g.Size {
		return 0, fmt.Errorf("%s has %d bytes in blocks of %d, and the disk now has %d in blocks of %d; detach it first",
			d.Path(), size, 1<<p.logicalShift, g.Size, g.BlockSize)
	}
	if wasReadOnly := p.attributes&attributeReadOnly != 0; wasReadOnly != g.ReadOnly {
		return 0, fmt.Errorf("%s was attached with read-only %t, and now it would be %t; attach it as before, or detach it first",
			d.Path(), wasReadOnly, g.ReadOnly)
	}
	return size, nil
}

// Stop ends the block device. It waits for the requests that a live server holds.
func (d *Device) Stop() error {
	if err := d.driver.tell(cmdStop, d.info.id, 0); err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("stop %s: %w", d.Path(), err)
	}
	return nil
}

// Remove ends a device that has no server. I/O that waits for one fails.
func (d *Device) Remove() error {
	var now deviceInfo
	if exchange(d.driver, cmdGetInfo, d.info.id, &now) != nil || now.label != d.info.label {
		return nil // It has gone, and its number may be another's.
	}
	if err := d.Stop(); err != nil {
		return err
	}
	err := d.driver.send(cmdDelete, controlCommand{device: d.info.id}, deleteTimeout)
	if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("delete %s: %w", d.Path(), err)
	}
	return nil
}
