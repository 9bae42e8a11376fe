package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/internal/apiserver"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target/api"
)

const (
	// minTopInterval keeps top from being a load of its own.
	minTopInterval = 100 * time.Millisecond
	// topPatience is how long the server gets for each status.
	topPatience = 30 * time.Second
)

// frame is one interval of top.
type frame struct {
	Time     time.Time       `json:"time"`
	Sessions int             `json:"sessions"`
	Disks    []namedActivity `json:"disks"`
	Hosts    []namedActivity `json:"hosts"`
}

func topCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Show the busiest disks and hosts, live",
		Long: `Show the busiest disks and hosts of a running server. In a terminal, the screen is drawn again after each
interval until you press q. With --count or --json, or into a pipe, it prints one interval after another
and leaves no row out.

THROTTLED/S is the commands that a limit has made wait. MEAN is the latency of reads, writes and flushes,
that wait included.`,
		Example: `  iser-target top
  iser-target top --sort throughput --count 5 --json`,
		Args: cli.Args(),
	}
	connect := addClientFlags(cmd)
	asJSON := cmd.Flags().Bool("json", false, "print a JSON object for each interval")
	interval := cmd.Flags().Duration("interval", time.Second, "how long to measure for each screen")
	count := cmd.Flags().Uint("count", 1, "print this `number` of intervals; 0 for no end")
	order := cmd.Flags().String("sort", "iops", "the `measure` that orders the rows: iops, throughput or latency")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		measure := measureNamed(*order)
		switch {
		case measure == nil:
			return cli.Usagef("cannot sort by %q; use iops, throughput or latency", *order)
		case *interval < minTopInterval:
			return cli.Usagef("--interval is too short; give at least %v", minTopInterval)
		}
		client, err := connect()
		if err != nil {
			return err
		}
		defer client.Close()
		s := &sampler{client: client, interval: *interval, measure: measure}
		if err := s.ask(cmd.Context()); err != nil {
			return err
		}
		if !*asJSON && !cmd.Flags().Changed("count") && outputIsTerminal() {
			return watch(cmd.Context(), s)
		}
		return printFrames(cmd.Context(), cmd.OutOrStdout(), s, *count, *asJSON)
	}
	return cmd
}

// measureNamed returns nil for an unknown name.
func measureNamed(name string) func(activity) float64 {
	switch strings.ToLower(name) {
	case "iops":
		return activity.iops
	case "throughput":
		return activity.throughput
	case "latency":
		return func(a activity) float64 { return a.Mean.Seconds() }
	}
	return nil
}

// sampler makes frames out of a server's successive statuses.
type sampler struct {
	client   *api.Client
	interval time.Duration
	measure  func(activity) float64

	last apiserver.Status
	at   time.Time
}

func (s *sampler) ask(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, topPatience)
	defer cancel()
	var status apiserver.Status
	asked := time.Now() // The server reads its counters first, and a long answer takes time after that.
	if err := s.client.Status(ctx, &status); err != nil {
		return err
	}
	s.last, s.at = status, asked
	return nil
}

// next waits for an interval, and returns what has happened since the last status.
func (s *sampler) next(ctx context.Context) (frame, error) {
	select {
	case <-time.After(s.interval):
	case <-ctx.Done():
		return frame{}, ctx.Err()
	}
	before, began := s.last, s.at
	if err := s.ask(ctx); err != nil {
		return frame{}, err
	}
	if !s.last.Started.Equal(before.Started) { // The server has restarted, and its counters with it.
		return s.next(ctx)
	}
	elapsed := s.at.Sub(began)
	f := frame{
		Time: s.at, Sessions: len(s.last.Sessions),
		Disks: diskActivity(before.Status, s.last.Status, elapsed), Hosts: hostActivity(before.Status, s.last.Status, elapsed),
	}
	sortActivity(f.Disks, s.measure)
	sortActivity(f.Hosts, s.measure)
	return f, nil
}

// printFrames prints count frames, or with zero goes on until ctx ends.
func printFrames(ctx context.Context, out io.Writer, s *sampler, count uint, asJSON bool) error {
	for printed := uint(0); count == 0 || printed < count; printed++ {
		f, err := s.next(ctx)
		switch {
		case ctx.Err() != nil && count == 0:
			return nil
		case err != nil:
			return err
		case asJSON:
			err = cli.WriteJSON(out, f)
		default:
			_, err = fmt.Fprintln(out, f.text(len(f.Disks)+len(f.Hosts)))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// frameOverhead is the lines of a frame's text that are not rows: its summary, and two for each table.
const frameOverhead = 5

// text has at most so many rows in its two tables. Each table gets half, and what the other leaves.
func (f frame) text(rows int) string {
	var iops, throughput float64
	for _, d := range f.Disks {
		iops, throughput = iops+d.iops(), throughput+d.throughput()
	}
	hosts := min(len(f.Hosts), max(rows/2, rows-len(f.Disks)))
	disks := min(len(f.Disks), rows-hosts)

	var text strings.Builder
	fmt.Fprintf(&text, "%s  IOPS: %s  throughput: %s  disks: %d  hosts: %d  sessions: %d\n",
		f.Time.Format(time.TimeOnly), formatRate(iops), formatThroughput(throughput), len(f.Disks), len(f.Hosts), f.Sessions)
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	table(w, activityColumns+"DISK", activityRows(f.Disks[:disks]))
	table(w, activityColumns+"HOST", activityRows(f.Hosts[:hosts]))
	w.Flush() // A strings.Builder takes everything.
	return text.String()
}

// watch draws frames on the terminal until the user quits. It outlasts a restart of the server.
func watch(ctx context.Context, s *sampler) (err error) {
	ctx, quit := context.WithCancel(ctx)
	defer quit()
	display := openScreen(quit)
	defer func() { err = cmp.Or(err, display.close()) }()
	for text := "measuring; press q to quit"; ctx.Err() == nil; {
		if err := display.draw(text); err != nil {
			return err
		}
		if f, err := s.next(ctx); err != nil {
			text = cli.Printable(err.Error()) + "\ntrying again; press q to quit"
		} else {
			text = f.text(max(display.height()-frameOverhead, 0))
		}
	}
	return nil
}
