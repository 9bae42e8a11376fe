package lun

import (
	"fmt"

	"github.com/goiser/goiser/internal/scsi"
)

// The fields of standard INQUIRY data, padded. Hosts match rules against vendor
// and product, so those never change.
const (
	vendor   = "GOISER  "
	product  = "DISK            "
	revision = "0001"
)

// The first byte of INQUIRY data.
const (
	directAccessDevice = 0x00
	noDevice           = 0x7f
)

func inquiry(c *Command) error {
	page := scsi.VPDPage(c.CDB[2])
	switch {
	case c.CDB[1]&scsi.FlagEVPD == 0 && page != 0:
		return badCDB(2, 7)
	case c.CDB[1]&scsi.FlagEVPD == 0:
		return c.reply(standardInquiry(c.itl != nil, c.itl != nil && c.disk().shared()))
	case c.itl == nil && page == scsi.VPDSupportedPages:
		return c.reply([]byte{noDevice, byte(page), 0, 1, byte(page)})
	case c.itl == nil:
		return illegal(scsi.CodeLUNNotSupported)
	case c.disk().anonymous && (page == scsi.VPDSerialNumber || page == scsi.VPDDeviceIdentification):
		return restrictNoMedium.refusal()
	}
	b := []byte{directAccessDevice, byte(page), 0, 0}
	if page == scsi.VPDSupportedPages {
		b = append(b, byte(page))
	}
	for _, known := range vpdPages {
		switch page {
		case scsi.VPDSupportedPages:
			b = append(b, byte(known.page))
		case known.page:
			b = known.append(c.itl, b)
		}
	}
	if len(b) == 4 {
		return badCDB(2, 7)
	}
	be.PutUint16(b[2:], uint16(len(b)-4))
	return c.reply(b)
}

func standardInquiry(present, shared bool) []byte {
	const (
		versionSPC4                  = 0x06
		hierarchical, responseFormat = 0x10, 0x02
		implicitALUA, thirdPartyCopy = 0x10, 0x08
		explicitALUA, multiplePorts  = 0x20, 0x10
		commandQueuing               = 0x02
		sam5, iSCSI, spc4, sbc3      = 0x00a0, 0x0960, 0x0460, 0x04c0
	)
	b := make([]byte, 96)
	b[0], b[2], b[3], b[4] = bit(!present, noDevice), versionSPC4, hierarchical|responseFormat, byte(len(b)-5)
	b[5] = bit(present, implicitALUA|thirdPartyCopy) | bit(shared, explicitALUA)
	b[6], b[7] = bit(shared, multiplePorts), commandQueuing
	copy(b[8:], vendor+product+revision)
	for i, standard := range []uint16{sam5, iSCSI, spc4, sbc3} {
		be.PutUint16(b[58+2*i:], standard)
	}
	return b
}

// vpdPages is in ascending order. Each function appends to the page's header.
var vpdPages = []struct {
	page   scsi.VPDPage
	append func(itl *itlNexus, header []byte) []byte
}{
	{scsi.VPDSerialNumber, func(itl *itlNexus, b []byte) []byte { return append(b, itl.disk.identity.Serial...) }},
	{scsi.VPDDeviceIdentification, deviceIdentification},
	{scsi.VPDExtendedInquiry, extendedInquiry},
	{scsi.VPDThirdPartyCopy, thirdPartyCopy},
	{scsi.VPDBlockLimits, blockLimits},
	{scsi.VPDBlockCharacteristics, blockCharacteristics},
	{scsi.VPDProvisioning, provisioningPage},
}

// padTo pads a page to its length, so that fields can be set by their offsets.
func padTo(b []byte, length int) []byte { return append(b, make([]byte, length-len(b))...) }

// The first two bytes of a designation descriptor.
const (
	codeSetBinary = 0x01
	codeSetASCII  = 0x02
	codeSetUTF8   = 0x03
	overISCSI     = 0x50

	ofLogicalUnit = 0x00
	ofTargetPort  = 0x90 // with the bit that says that the protocol is given
	ofTarget      = 0xa0 // likewise

	designatorVendor       = 0x1
	designatorNAA          = 0x3
	designatorRelativePort = 0x4
	designatorPortGroup    = 0x5
	designatorName         = 0x8
)

type designator struct {
	codeSet, kind byte
	value         string
}

// designators are the names of the logical unit itself.
func (d *Disk) designators() []designator {
	return []designator{
		{codeSetBinary, ofLogicalUnit | designatorNAA, string(d.identity.NAA)},
		{codeSetASCII, ofLogicalUnit | designatorVendor, vendor + d.identity.Serial},
	}
}

func deviceIdentification(itl *itlNexus, b []byte) []byte {
	target := itl.nexus.id.Target
	self := string(be.AppendUint32(nil, uint32(itl.disk.alua.Load().self)))
	for _, d := range append(itl.disk.designators(),
		designator{overISCSI | codeSetBinary, ofTargetPort | designatorRelativePort, self},
		designator{overISCSI | codeSetBinary, ofTargetPort | designatorPortGroup, self},
		designator{overISCSI | codeSetUTF8, ofTargetPort | designatorName, nullPadded(fmt.Sprintf("%s,t,0x%04x", target, portalGroupTag))},
		designator{overISCSI | codeSetUTF8, ofTarget | designatorName, nullPadded(target)},
	) {
		b = append(append(b, d.codeSet, d.kind, 0, byte(len(d.value))), d.value...)
	}
	return b
}

// nullPadded ends a name with enough zeros to make a multiple of four bytes.
func nullPadded(name string) string { return name + "\x00\x00\x00\x00"[len(name)%4:] }

func extendedInquiry(_ *itlNexus, b []byte) []byte {
	const headOfQueue, ordered, simple, volatileCache = 0x04, 0x02, 0x01, 0x01
	b = padTo(b, 64)
	b[5], b[6] = headOfQueue|ordered|simple, volatileCache
	return b
}

func blockLimits(itl *itlNexus, b []byte) []byte {
	d := itl.disk
	b = padTo(b, 64)
	const writeSameNonZero = 0x01
	b[4], b[5] = writeSameNonZero, d.maxCompareAndWrite()
	be.PutUint16(b[6:], 1<<d.physicalExponent()) // optimal granularity
	be.PutUint32(b[8:], d.blocksIn(MaxTransfer))
	be.PutUint32(b[12:], d.blocksIn(MaxTransfer)) // optimal length
	if d.thin() {
		be.PutUint32(b[20:], d.blocksIn(maxUnmapBytes))
		be.PutUint32(b[24:], maxUnmapDescriptors)
	}
	// The granularity is only a hint. Given one with larger blocks, QEMU 7.2 aborts on a long read.
	if d.thin() && 1<<d.blockShift == DefaultBlockSize {
		const alignmentValid = 0x80
		be.PutUint32(b[28:], max(1, d.blocksIn(min(d.volume.Properties().AllocationUnit, maxUnmapBytes))))
		b[32] = alignmentValid
	}
	be.PutUint64(b[36:], maxWriteSameBlocks)
	return b
}

func blockCharacteristics(itl *itlNexus, b []byte) []byte {
	const nonRotating = 1
	b = padTo(b, 64)
	b[5] = bit(itl.disk.volume.Properties().SolidState, nonRotating)
	return b
}

func provisioningPage(itl *itlNexus, b []byte) []byte {
	const byUnmap, byWriteSame16, byWriteSame10, readsZeros = 0x80, 0x40, 0x20, 0x04
	const thinProvisioned = 2
	thin := itl.disk.thin()
	return append(b, 0, bit(thin, byUnmap|byWriteSame16|byWriteSame10)|bit(itl.disk.unmapsToZeros(), readsZeros), bit(thin, thinProvisioned), 0)
}
