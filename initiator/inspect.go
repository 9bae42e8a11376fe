package initiator

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/verbs"
)

// answerSize is the allocation length for data of unknown length.
const answerSize = 4096

// description is what one inspection found. It never changes afterwards.
type description struct {
	Info
	identity identity
	portNumbers

	state         PathState
	alua          bool     // Whether the target reported the ALUA state of the port's group.
	explicitALUA  bool     // Whether the target takes SET TARGET PORT GROUPS.
	servingGroups []uint16 // The port groups that serve I/O.

	takesFUA, takesUnmap   bool
	maxUnmap, maxWriteSame int64
}

// portNumbers is the relative target port identifier and the target port group of a session, from VPD page
// 0x83.
type portNumbers struct {
	relativePort, group uint16
}

// sized reports whether the disk's size and limits are known. A standby path need not tell them.
func (d *description) sized() bool { return d.BlockSize != 0 }

// inspect reads the disk's identity, ALUA state, size and limits. It also returns how many requests for an
// inspection had been made when it began. It runs in the path's goroutine. If the disk is not ready, the size
// and limits come from last, which is the session's previous description or nil.
func (s *session) inspect(ctx context.Context, last *description) (d *description, covered uint32, err error) {
	// This clears the pending unit attentions first. One that came later would call for another inspection.
	_, readiness := s.run(ctx, scsi.TestUnitReady(), nil, 0)
	if _, answered := errors.AsType[*SCSIError](readiness); readiness != nil && !answered {
		return nil, 0, readiness
	}
	select {
	case <-s.recheck:
	default:
	}
	covered = s.inspectionsRequested.Load()

	d = &description{Info: s.info(), state: PathActive}
	pages, err := s.readIdentity(ctx, d)
	if errors.Is(err, ErrNoLUN) && s.switchToPlainLUN(ctx) {
		return s.inspect(ctx, last)
	}
	if err == nil {
		err = s.path.shared.identity.check(d.identity, len(s.options.Paths) > 0)
	}
	if err != nil {
		return nil, 0, err
	}
	if e := pathFault(readiness); e != nil && d.state.serves() {
		d.state = e.pathState()
	}
	if last == nil && d.state.serves() && hasSense(readiness, scsi.KeyNotReady) {
		if err := s.startUnit(ctx, readiness); err != nil {
			return nil, 0, err
		}
	}
	err = s.readGeometry(ctx, d, pages)
	switch {
	case err == nil:
	case pathFault(err) != nil || !d.state.serves():
		d.BlockSize = 0
		if d.state.serves() {
			d.state = pathFault(err).pathState()
		}
	case last != nil && last.sized() && hasSense(err, scsi.KeyNotReady):
		kept := *last // The path stays usable, so requests get the disk's own NOT READY.
		kept.state, kept.servingGroups = d.state, d.servingGroups
		d = &kept
	default:
		return nil, 0, err
	}
	return d, covered, nil
}

// startUnit starts a disk that is only stopped.
func (s *session) startUnit(ctx context.Context, readiness error) error {
	if e, _ := errors.AsType[*SCSIError](readiness); e.Code != scsi.CodeStartRequired {
		return fmt.Errorf("the disk is not ready: %w", readiness)
	}
	const start = 0x01
	_, err := s.run(ctx, scsi.CDB{0: byte(scsi.OpStartStopUnit), 4: start}, nil, 0)
	return err
}

// info returns the fields of an Info that the login has decided.
func (s *session) info() Info {
	u, plan := s.path.url, s.terms.Plan
	info := Info{
		Target: u.Target, LUN: u.LUN, Transport: u.Transport, InitiatorName: s.options.InitiatorName,
		Depth: s.capacity.Commands, MaxTransfer: min(maxChunk, s.capacity.Transfer),
		HeaderDigest: s.params.HeaderDigest, DataDigest: s.params.DataDigest,
		Device: s.device, Polling: s.polling, Registration: plan.Strategy, RemoteInvalidation: s.terms.RemoteInvalidation,
		Plan: Plan{plan.RequestsPerCommand, plan.Sends, plan.Receives, plan.ShortOfMemory},
	}
	if s.options.Timestamps {
		info.Clock = cmp.Or(s.terms.Clock, verbs.SoftwareClock)
	}
	return info
}

// vpd is the pages of vital product data that a disk has, each without its header.
type vpd map[scsi.VPDPage][]byte

// readIdentity reads what a target reports in every ALUA state: the INQUIRY data, the VPD pages and that
// state.
func (s *session) readIdentity(ctx context.Context, d *description) (vpd, error) {
	const inquirySize, directAccess, implicitALUA, explicitALUA = 36, 0x00, 0x10, 0x20
	b, err := s.run(ctx, scsi.Inquiry(inquirySize), nil, inquirySize)
	if errors.Is(err, ErrNoLUN) || err == nil && (len(b) == 0 || b[0] != directAccess) {
		return nil, s.missingLUN(ctx)
	} else if err != nil {
		return nil, err
	}
	b = padded(b, inquirySize)
	d.Vendor, d.Product, d.Revision = label(b[8:16]), label(b[16:32]), label(b[32:36])
	d.explicitALUA = b[5]&explicitALUA != 0

	pages, err := s.readVPD(ctx)
	if err != nil {
		return nil, err
	}
	d.Serial = label(pages[scsi.VPDSerialNumber])
	d.readDesignators(pages[scsi.VPDDeviceIdentification])
	if b[5]&(implicitALUA|explicitALUA) != 0 {
		err = s.readAccess(ctx, d)
	}
	return pages, err
}

func (s *session) readVPD(ctx context.Context) (vpd, error) {
	const headerSize = 4
	pages := vpd{}
	for _, page := range []scsi.VPDPage{
		scsi.VPDSupportedPages, scsi.VPDSerialNumber, scsi.VPDDeviceIdentification,
		scsi.VPDBlockLimits, scsi.VPDBlockCharacteristics, scsi.VPDProvisioning,
	} {
		if page != scsi.VPDSupportedPages && !slices.Contains(pages[scsi.VPDSupportedPages], byte(page)) {
			continue
		}
		b, err := s.run(ctx, scsi.InquiryVPD(page, answerSize), nil, answerSize)
		if err != nil && (!hasSense(err, scsi.KeyIllegalRequest) || errors.Is(err, ErrNoLUN)) {
			return nil, err
		}
		if err == nil && len(b) >= headerSize && b[1] == byte(page) {
			pages[page] = b[headerSize:min(len(b), headerSize+int(binary.BigEndian.Uint16(b[2:])))]
		}
	}
	return pages, nil
}

// padded returns b with zeros added up to size, so that fields which a short answer lacks read as zero.
func padded(b []byte, size int) []byte {
	return append(b[:len(b):len(b)], make([]byte, max(size-len(b), 0))...)
}

// label returns a peer's ASCII field without its padding, and with nothing that a terminal acts on.
func label(field []byte) string {
	return strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' {
			return '?'
		}
		return r
	}, strings.Trim(string(field), " \x00"))
}
