package activity

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/goiser/goiser/cmd/iser-target/internal/display"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

// Columns are the headings for Rows. The caller appends the name's heading, which comes last
// because names can be long.
const Columns = "IOPS,READS/S,WRITES/S,THROUGHPUT,MEAN,THROTTLED/S,LIMIT,"

// Rows returns a table row for each disk or host.
func Rows(all []Named) (rows [][]any) {
	for _, a := range all {
		rows = append(rows, []any{
			display.Rate(a.IOPS()), display.Rate(a.Reads), display.Rate(a.Writes), display.Throughput(a.Throughput()),
			display.Latency(a.Mean), display.Rate(a.Throttled), display.Limit(api.Limit(a.Limit)), a.Name,
		})
	}
	return rows
}

// Print writes the report as tables.
func (r Report) Print(out io.Writer) error { return display.Aligned(out, r.write) }

func (r Report) write(w io.Writer) {
	fmt.Fprintf(w, "iser-target %s, process %d, up %v\n", r.Version, r.PID, display.Since(r.Started))
	var portals, disks, faults, limits, registrations, sessions, traffic [][]any
	for _, p := range r.Portals {
		if !p.Up {
			portals = append(portals, []any{p.Address, p.Reason})
		}
	}
	for i, d := range slices.Concat(r.Disks, r.AddedDisks) {
		lun := strconv.Itoa(int(d.LUN))
		if i >= len(r.Disks) { // Each host has its own LUN for a pool's disk.
			lun = d.Name
		}
		if !d.Ready {
			faults = append(faults, []any{d.Target, lun, d.Health, d.Reason})
		}
		if d.Limit != (target.Limit{}) {
			limits = append(limits, []any{d.Target, lun, display.Limit(api.Limit(d.Limit))})
		}
		disks = append(disks, []any{d.Target, lun, d.Health, cli.Size(d.Size).Rounded(), strings.TrimSpace(d.Serial), reservation(d.Reservations), d.Name})
		for _, who := range d.Reservations.Registrations {
			registrations = append(registrations, []any{d.Target, lun, who.Key, who.Initiator, who.ISID})
		}
	}
	for i, s := range r.Sessions {
		var iops, mean string
		if i < len(r.SessionRates) {
			iops, mean = display.Rate(r.SessionRates[i].IOPS()), display.Latency(r.SessionRates[i].Mean)
		}
		sessions = append(sessions, []any{
			s.Initiator, s.ISID, s.Remote, s.Target, s.Transport, s.Registration, fmt.Sprintf("%d/%d", s.InFlight, s.Depth), display.Since(s.Since),
			s.ID, s.Reads, s.Writes, iops, mean,
		})
	}
	for _, t := range r.Rates {
		traffic = append(traffic, []any{t.Target, cmp.Or(t.Exported, strconv.Itoa(int(t.LUN))), t.Transport, t.Operation, display.Rate(t.Commands),
			display.Throughput(t.Bytes), t.Errors, t.Mean.Round(time.Microsecond), t.P99})
	}
	display.Table(w, "TARGET,LUN,STATE,SIZE,SERIAL,RESERVATION,DISK", disks)
	display.Table(w, "TARGET,LUN,HEALTH,REASON", faults)
	display.Table(w, "TARGET,LUN,LIMIT", limits)
	display.Table(w, "PORTAL DOWN,REASON", portals)
	display.Table(w, "TARGET,LUN,KEY,REGISTERED BY,ISID", registrations)
	display.Table(w, "INITIATOR,ISID,FROM,TARGET,TRANSPORT,REGISTRATION,IN FLIGHT,UP,ID,READS,WRITES,IOPS,MEAN", sessions)
	if len(sessions) == 0 {
		fmt.Fprintln(w, "\nno sessions")
	}
	display.Table(w, Columns+"HOST", Rows(r.HostRates))
	display.Table(w, "TARGET,LUN,TRANSPORT,OPERATION,IOPS,THROUGHPUT,ERRORS,MEAN,99% WITHIN", traffic)
}

func reservation(r target.Reservations) string {
	if r.Type == "" {
		return ""
	}
	return r.Type + " by " + cmp.Or(r.Holder, "all registrants")
}
