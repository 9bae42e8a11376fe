package lun

import (
	"slices"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target/internal/volume"
)

// logParameter is one entry of a log page.
type logParameter struct {
	code    uint16
	control byte
	value   []byte
}

// The control bytes of parameters. Both have TSD set, since nothing is saved across a restart.
const (
	logCounter = 0x22
	logList    = 0x23
)

// logPage returns its parameters in ascending order.
type logPage struct {
	code       scsi.LogPage
	parameters func(*Disk) []logParameter
}

// logPages is in ascending order.
var logPages = []logPage{
	{scsi.LogWriteErrors, func(d *Disk) []logParameter {
		return errorCounters(d.traffic().BytesWritten, d.statistics.writeErrors.Load())
	}},
	{scsi.LogReadErrors, func(d *Disk) []logParameter {
		return errorCounters(d.traffic().BytesRead, d.statistics.readErrors.Load())
	}},
	{scsi.LogNonMediumErrors, func(d *Disk) []logParameter {
		return []logParameter{counters(0, d.statistics.otherErrors.Load())}
	}},
	{scsi.LogSelfTestResults, selfTestResults},
	{scsi.LogGeneralStatistics, generalStatistics},
	{scsi.LogInformationalExceptions, informationalExceptions},
}

// allLogSubpages asks for a list that has subpages too. No page here has any other.
const allLogSubpages = 0xff

func logSense(c *Command) error {
	const cumulativeValues = 1
	control, code, subpage := c.CDB[2]>>6, scsi.LogPage(c.CDB[2]&pageCodeMask), c.CDB[3]
	i := slices.IndexFunc(logPages, func(p logPage) bool { return p.code == code })
	switch {
	case i < 0 && code != scsi.LogSupportedPages:
		return badCDB(2, 5)
	case subpage != 0 && subpage != allLogSubpages:
		return badCDB(3, 7)
	case code == scsi.LogSupportedPages || subpage == allLogSubpages:
		return c.replyLogPage(code, subpage, listLogPages(code, subpage))
	}
	var body []byte
	for _, p := range logPages[i].parameters(c.disk()) {
		if uint64(p.code) < c.field(5, 2) { // the parameter pointer
			continue
		}
		if p.control == logCounter && control != cumulativeValues {
			clear(p.value) // Counters start at zero, and have no thresholds.
		}
		body = append(append(be.AppendUint16(body, p.code), p.control, byte(len(p.value))), p.value...)
	}
	if body == nil {
		return badCDB(5, 7)
	}
	return c.replyLogPage(code, 0, body)
}

func (c *Command) replyLogPage(code scsi.LogPage, subpage byte, body []byte) error {
	const subpageFormat = 0x40
	header := be.AppendUint16([]byte{byte(code) | bit(subpage != 0, subpageFormat), subpage}, uint16(len(body)))
	return c.reply(append(header, body...))
}

// listLogPages lists all pages, all pages with their subpages, or the subpages of one page.
func listLogPages(code scsi.LogPage, subpage byte) (b []byte) {
	list := func(page scsi.LogPage) {
		switch {
		case subpage == 0:
			b = append(b, byte(page))
		case page == code:
			b = append(b, byte(page), 0, byte(page), allLogSubpages)
		case code == scsi.LogSupportedPages:
			b = append(b, byte(page), 0)
		}
	}
	list(scsi.LogSupportedPages)
	for _, page := range logPages {
		list(page.code)
	}
	return b
}

func counters(code uint16, values ...uint64) logParameter {
	p := logParameter{code: code, control: logCounter}
	for _, value := range values {
		p.value = be.AppendUint64(p.value, value)
	}
	return p
}

// errorCounters has no corrected errors, because the storage does not tell the server of those.
func errorCounters(bytes, failures uint64) []logParameter {
	const totalCorrected, totalBytes, totalUncorrected = 3, 5, 6
	return []logParameter{counters(totalCorrected, 0), counters(totalBytes, bytes), counters(totalUncorrected, failures)}
}

// selfTestResults has only unused entries: SPC-4 does not log the default self-test, and there is no other.
func selfTestResults(*Disk) (entries []logParameter) {
	const count, length = 20, 16
	for code := range uint16(count) {
		entries = append(entries, logParameter{1 + code, logList, make([]byte, length)})
	}
	return entries
}

// generalStatistics has no times, because only a sample of commands is timed. Their unit is zero to
// show that. Their parameters are there all the same, since sg_logs does not decode a shorter page.
func generalStatistics(d *Disk) []logParameter {
	const accessStatistics, idleTime, timeInterval = 1, 2, 3
	t := d.traffic()
	return []logParameter{
		counters(accessStatistics, t.Reads, t.Writes, t.BytesWritten>>d.blockShift, t.BytesRead>>d.blockShift, 0, 0, 0, 0),
		counters(idleTime, 0),
		{timeInterval, logList, make([]byte, 8)},
	}
}

// informationalExceptions is where smartctl reads a disk's health.
func informationalExceptions(d *Disk) []logParameter {
	const general, noTemperature = 0, 0xff
	code := scsi.CodeNone
	switch d.volume.Health().State {
	case volume.Failed, volume.Missing:
		code = scsi.CodeFailurePredicted
	case volume.Stalled:
		code = scsi.CodeWarning
	case volume.Ready:
	}
	return []logParameter{{general, logList, append(be.AppendUint16(nil, uint16(code)), noTemperature, noTemperature)}}
}
