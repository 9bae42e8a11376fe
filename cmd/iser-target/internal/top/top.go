// Package top shows the frames of an [activity.Sampler]. [Watch] redraws the terminal for each frame, and
// [Print] writes one after another.
package top

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/goiser/goiser/cmd/iser-target/internal/activity"
	"github.com/goiser/goiser/cmd/iser-target/internal/display"
	"github.com/goiser/goiser/internal/cli"
)

// Print prints count frames, or with zero goes on until ctx ends.
func Print(ctx context.Context, out io.Writer, s *activity.Sampler, count uint, asJSON bool) error {
	for printed := uint(0); count == 0 || printed < count; printed++ {
		f, err := s.Next(ctx)
		switch {
		case ctx.Err() != nil && count == 0:
			return nil
		case err != nil:
			return err
		case asJSON:
			err = cli.WriteJSON(out, f)
		default:
			_, err = fmt.Fprintln(out, frameText(f, len(f.Disks)+len(f.Hosts)))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// frameOverhead is the lines of a frame's text that are not rows: its summary, and two for each table.
const frameOverhead = 5

// frameText formats the frame with at most the given number of rows in its two tables. Each table gets half of them,
// plus any that the other does not need.
func frameText(f activity.Frame, rows int) string {
	var iops, throughput float64
	for _, d := range f.Disks {
		iops, throughput = iops+d.IOPS(), throughput+d.Throughput()
	}
	hosts := min(len(f.Hosts), max(rows/2, rows-len(f.Disks)))
	disks := min(len(f.Disks), rows-hosts)

	var text strings.Builder
	fmt.Fprintf(&text, "%s  IOPS: %s  throughput: %s  disks: %d  hosts: %d  sessions: %d\n",
		f.Time.Format(time.TimeOnly), display.Rate(iops), display.Throughput(throughput), len(f.Disks), len(f.Hosts), f.Sessions)
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	display.Table(w, activity.Columns+"DISK", activity.Rows(f.Disks[:disks]))
	display.Table(w, activity.Columns+"HOST", activity.Rows(f.Hosts[:hosts]))
	w.Flush() // Writing to a strings.Builder cannot fail.
	return text.String()
}

// Watch draws frames on the terminal until the user quits. If the server stops, it keeps trying until the server
// is back.
func Watch(ctx context.Context, s *activity.Sampler) (err error) {
	ctx, quit := context.WithCancel(ctx)
	defer quit()
	terminal := openScreen(quit)
	defer func() { err = cmp.Or(err, terminal.close()) }()
	for text := "measuring; press q to quit"; ctx.Err() == nil; {
		if err := terminal.draw(text); err != nil {
			return err
		}
		if f, err := s.Next(ctx); err != nil {
			text = cli.Printable(err.Error()) + "\ntrying again; press q to quit"
		} else {
			text = frameText(f, max(terminal.height()-frameOverhead, 0))
		}
	}
	return nil
}
