package main

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/internal/apiserver"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/api"
)

// statusPatience is how long a server gets to give its status.
const statusPatience = 30 * time.Second

// report is a status, and the traffic during the interval before it.
type report struct {
	apiserver.Status
	Rates        []rate          `json:"rates"`
	HostRates    []namedActivity `json:"host_rates"`
	SessionRates []sessionRate   `json:"session_rates"`
}

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show a running server's disks, hosts, sessions and traffic",
		Long: `Show a running server's disks, reservations, hosts and sessions, and their rates and latencies over a
short interval. On this machine, only the user who runs the server, and root, may ask.`,
		Example: "  iser-target status --json --interval 0",
		Args:    cli.Args(),
	}
	connect := addClientFlags(cmd)
	asJSON := cmd.Flags().Bool("json", false, "print JSON, with every counter")
	interval := cmd.Flags().Duration("interval", time.Second, "how long to measure rates; 0 for none")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		client, err := connect()
		if err != nil {
			return err
		}
		defer client.Close()
		r, err := measure(cmd.Context(), client, *interval)
		if err != nil {
			return err
		}
		if *asJSON {
			return cli.WriteJSON(cmd.OutOrStdout(), r)
		}
		return r.print(cmd.OutOrStdout())
	}
	return cmd
}

func askStatus(ctx context.Context, client *api.Client, patience time.Duration) (status apiserver.Status, err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	err = client.Status(ctx, &status)
	return status, err
}

func measure(ctx context.Context, client *api.Client, interval time.Duration) (report, error) {
	start := time.Now() // The server reads its counters first, and a long answer takes time after that.
	before, err := askStatus(ctx, client, statusPatience)
	if err != nil || interval <= 0 {
		return report{before, []rate{}, []namedActivity{}, []sessionRate{}}, err
	}
	select {
	case <-time.After(interval):
	case <-ctx.Done():
		return report{}, ctx.Err()
	}
	elapsed := time.Since(start)
	after, err := askStatus(ctx, client, statusPatience)
	return report{
		after, rates(before.Traffic, after.Traffic, elapsed),
		hostActivity(before.Status, after.Status, elapsed), sessionActivity(before.Status, after.Status, elapsed),
	}, err
}

func (r report) print(out io.Writer) error {
	buffered := bufio.NewWriter(out) // The table writes each cell and each gap on its own.
	w := tabwriter.NewWriter(buffered, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "iser-target %s, process %d, up %v\n", r.Version, r.PID, since(r.Started))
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
			limits = append(limits, []any{d.Target, lun, formatLimit(api.Limit(d.Limit))})
		}
		disks = append(disks, []any{d.Target, lun, d.Health, cli.Size(d.Size).Rounded(), strings.TrimSpace(d.Serial), reservation(d.Reservations), d.Name})
		for _, who := range d.Reservations.Registrations {
			registrations = append(registrations, []any{d.Target, lun, who.Key, who.Initiator, who.ISID})
		}
	}
	for i, s := range r.Sessions {
		var iops, mean string
		if i < len(r.SessionRates) {
			iops, mean = formatRate(r.SessionRates[i].iops()), formatLatency(r.SessionRates[i].Mean)
		}
		sessions = append(sessions, []any{
			s.Initiator, s.ISID, s.Remote, s.Target, s.Transport, s.Registration, fmt.Sprintf("%d/%d", s.InFlight, s.Depth), since(s.Since),
			s.ID, s.Reads, s.Writes, iops, mean,
		})
	}
	for _, t := range r.Rates {
		traffic = append(traffic, []any{t.Target, cmp.Or(t.Exported, strconv.Itoa(int(t.LUN))), t.Transport, t.Operation, formatRate(t.Commands),
			formatThroughput(t.Bytes), t.Errors, t.Mean.Round(time.Microsecond), t.P99})
	}
	table(w, "TARGET,LUN,STATE,SIZE,SERIAL,RESERVATION,DISK", disks)
	table(w, "TARGET,LUN,NOT READY,REASON", faults)
	table(w, "TARGET,LUN,LIMIT", limits)
	table(w, "PORTAL DOWN,REASON", portals)
	table(w, "TARGET,LUN,KEY,REGISTERED BY,ISID", registrations)
	table(w, "INITIATOR,ISID,FROM,TARGET,TRANSPORT,REGISTRATION,IN FLIGHT,UP,ID,READS,WRITES,IOPS,MEAN", sessions)
	if len(sessions) == 0 {
		fmt.Fprintln(w, "\nno sessions")
	}
	table(w, activityColumns+"HOST", activityRows(r.HostRates))
	table(w, "TARGET,LUN,TRANSPORT,OPERATION,IOPS,THROUGHPUT,ERRORS,MEAN,99% WITHIN", traffic)
	return cmp.Or(w.Flush(), buffered.Flush())
}

func since(t time.Time) time.Duration { return time.Since(t).Round(time.Second) }

func reservation(r target.Reservations) string {
	if r.Type == "" {
		return ""
	}
	return r.Type + " by " + cmp.Or(r.Holder, "all registrants")
}

// table prints nothing if there are no rows.
func table(w io.Writer, columns string, rows [][]any) {
	if len(rows) > 0 {
		fmt.Fprintf(w, "\n%s\n", strings.ReplaceAll(columns, ",", "\t"))
	}
	for _, row := range rows {
		showRow(w, row...)
	}
}
