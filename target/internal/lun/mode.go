package lun

import (
	"math"
	"slices"

	"github.com/goiser/goiser/internal/scsi"
)

// modePage is a page's default bytes, and the bits that MODE SELECT can flip.
// All initiators share the values, and none is saved.
type modePage struct {
	defaults []byte
	switches []modeSwitch
}

// modeSwitch is a bit that differs from its default while a setting is on.
type modeSwitch struct {
	index   int
	mask    byte
	setting setting
}

var modePages = []modePage{
	{defaults: []byte{byte(scsi.ModeErrorRecovery), 10, 11: 0}},
	{
		defaults: []byte{byte(scsi.ModeCaching), 18, 0x04 /* WCE */, 19: 0},
		switches: []modeSwitch{{2, 0x04, writeThrough}},
	},
	{
		defaults: []byte{
			byte(scsi.ModeControl), 10,
			2: 0x22,          // a task set for each nexus; no log parameters are saved
			3: 0x10,          // SIMPLE commands may be reordered
			5: 0x40,          // TAS: commands that another nexus aborts get TASK ABORTED
			8: 0xff, 9: 0xff, // no limit on BUSY
			11: 0,
		},
		switches: []modeSwitch{{2, 0x04, descriptorSense}, {4, 0x08, softwareProtect}},
	},
	{defaults: []byte{byte(scsi.ModeInformationalExceptions), 10, 0x08 /* DEXCPT */, 11: 0}},
}

func (p modePage) code() scsi.ModePage { return scsi.ModePage(p.defaults[0]) }

func (p modePage) values(settings setting) []byte {
	b := slices.Clone(p.defaults)
	for _, s := range p.switches {
		b[s.index] ^= bit(settings&s.setting != 0, s.mask)
	}
	return b
}

func (p modePage) changeable() []byte {
	b := padTo(slices.Clone(p.defaults[:2]), len(p.defaults))
	for _, s := range p.switches {
		b[s.index] |= s.mask
	}
	return b
}

const (
	pageCodeMask         = 0x3f
	longDescriptorLength = 16
	longLBA              = 0x01 // in the header of the ten-byte commands
)

func (d *Disk) blockDescriptor(long bool) []byte {
	if long {
		return be.AppendUint64(be.AppendUint64(nil, d.blocks()), uint64(d.blockSize()))
	}
	return be.AppendUint32(be.AppendUint32(nil, uint32(min(d.blocks(), math.MaxUint32))), uint32(d.blockSize()))
}

func modeSense(c *Command) error {
	const noDescriptor, acceptsLong = 0x08, 0x10
	const writeProtected, hasFUA = 0x80, 0x10
	d := c.disk()
	pages, err := d.sensePages(c.CDB[2]>>6, scsi.ModePage(c.CDB[2]&pageCodeMask), c.CDB[3])
	if err != nil {
		return err
	}
	var descriptor []byte
	if c.CDB[1]&noDescriptor == 0 {
		descriptor = d.blockDescriptor(c.CDB[1]&acceptsLong != 0)
	}
	body := slices.Concat(descriptor, pages)
	device := hasFUA | bit(c.itl.writeProtected(), writeProtected)
	header := []byte{byte(3 + len(body)), 0, device, byte(len(descriptor))}
	if c.CDB.Opcode() == scsi.OpModeSense10 {
		header = be.AppendUint16(nil, uint16(6+len(body)))
		header = append(header, 0, device, bit(len(descriptor) == longDescriptorLength, longLBA), 0, 0, byte(len(descriptor)))
	}
	return c.reply(append(header, body...))
}

func (d *Disk) sensePages(control byte, code scsi.ModePage, subpage byte) (b []byte, err error) {
	const current, changeable, defaults, saved = 0, 1, 2, 3
	const allSubpages = 0xff
	if control == saved {
		return nil, illegal(scsi.CodeSavingNotSupported)
	}
	if subpage != 0 && subpage != allSubpages {
		return nil, badCDB(3, 7)
	}
	for _, page := range modePages {
		if code != page.code() && code != scsi.ModeAllPages {
			continue
		}
		switch control {
		case current:
			b = append(b, page.values(setting(d.settings.Load()))...)
		case changeable:
			b = append(b, page.changeable()...)
		case defaults:
			b = append(b, page.defaults...)
		}
	}
	if b == nil {
		return nil, badCDB(2, 5)
	}
	return b, nil
}

func modeSelect(c *Command) error {
	const pageFormat = 0x10
	d, list := c.disk(), c.parameters()
	if len(list) == 0 {
		return nil
	}
	at, err := d.checkModeHeader(list, c.CDB.Opcode() == scsi.OpModeSelect10)
	if err != nil {
		return err
	}
	if at < len(list) && c.CDB[1]&pageFormat == 0 {
		return badCDB(1, 4)
	}
	var after setting
	err = c.change(func() (err error) {
		before := setting(d.settings.Load())
		if after, err = selectPages(before, list, at); err != nil || after == before {
			return err
		}
		return c.commit(func() {
			d.settings.Store(uint32(after))
			d.raiseAll(attentionModeChanged, c.nexus)
		})
	})
	if err == nil && after&(writeThrough|softwareProtect) != 0 {
		return d.volume.Flush() // the initiator expects a clean cache, even if an earlier command made the change
	}
	return err
}

// checkModeHeader checks that the header and block descriptor of a parameter
// list change nothing, and returns where its pages start.
func (d *Disk) checkModeHeader(list []byte, ten bool) (int, error) {
	header, mediumType := 4, 1
	if ten {
		header, mediumType = 8, 2
	}
	if len(list) < header {
		return 0, illegal(scsi.CodeParameterListLength)
	}
	length, long := int(list[3]), false
	if ten {
		length, long = int(be.Uint16(list[6:])), list[4]&longLBA != 0
	}
	current := d.blockDescriptor(long)
	switch {
	case list[mediumType] != 0:
		return 0, badParameter(mediumType)
	case length == 0:
		return header, nil
	case length != len(current):
		return 0, badParameter(header - 1)
	case len(list) < header+length:
		return 0, illegal(scsi.CodeParameterListLength)
	}
	// The halves are the capacity, for which zero means no change, and the block size.
	half := length / 2
	capacity, blockSize := list[header:header+half], list[header+half:header+length]
	if !slices.Equal(capacity, current[:half]) && slices.Max(capacity) != 0 {
		return 0, badParameter(header)
	}
	if !slices.Equal(blockSize, current[half:]) {
		return 0, badParameter(header + half)
	}
	return header + length, nil
}

// selectPages returns the settings that the pages from list[at] on ask for.
func selectPages(settings setting, list []byte, at int) (setting, error) {
	const savable = 0x80 // reserved here, but initiators echo what they sensed
	for at < len(list) {
		if len(list)-at < 2 {
			return 0, illegal(scsi.CodeParameterListLength)
		}
		i := slices.IndexFunc(modePages, func(p modePage) bool { return p.code() == scsi.ModePage(list[at]&^savable) })
		if i < 0 {
			return 0, badParameter(at)
		}
		page := modePages[i]
		switch {
		case list[at+1] != page.defaults[1]:
			return 0, badParameter(at + 1)
		case len(list)-at < len(page.defaults):
			return 0, illegal(scsi.CodeParameterListLength)
		}
		for _, s := range page.switches {
			settings &^= s.setting
			if (list[at+s.index]^page.defaults[s.index])&s.mask != 0 {
				settings |= s.setting
			}
		}
		for j, value := range page.values(settings) {
			if j > 0 && list[at+j] != value {
				return 0, badParameter(at + j)
			}
		}
		at += len(page.defaults)
	}
	return settings, nil
}
