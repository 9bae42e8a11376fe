// Package display formats the tables, sizes, rates and times that iser-target prints. Write rows with [Row],
// [Field] or [Table] inside a call to [Aligned]. They escape control characters, so a cell may hold any text.
package display

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target/api"
)

// Row writes one line of a table. The cells may hold a user's or a peer's text.
func Row(w io.Writer, cells ...any) {
	for i, cell := range cells {
		if i > 0 {
			fmt.Fprint(w, "\t")
		}
		fmt.Fprint(w, cmp.Or(cli.Printable(fmt.Sprint(cell)), "-"))
	}
	fmt.Fprintln(w)
}

// Field writes one labelled line about an object, or nothing if the value is empty.
func Field(w io.Writer, label, value string) {
	if value != "" {
		Row(w, label+":", value)
	}
}

// Time formats a time in the local zone, or returns "" for the zero time.
func Time(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.Local().Format(time.DateTime)
}

// Size formats a number of bytes, rounded.
func Size(bytes int64) string { return cli.Size(bytes).Rounded() }

// Limit formats a limit, or returns "" if there is none.
func Limit(limit api.Limit) string {
	iops, bandwidth := strconv.FormatInt(limit.IOPS, 10)+" IOPS", Size(limit.Bandwidth)+"/s"
	switch {
	case limit == api.Limit{}:
		return ""
	case limit.Bandwidth == 0:
		return iops
	case limit.IOPS == 0:
		return bandwidth
	}
	return iops + ", " + bandwidth
}

// Table writes an empty line, the comma-separated headings and the rows. It writes nothing if there are no rows.
func Table(w io.Writer, columns string, rows [][]any) {
	if len(rows) > 0 {
		fmt.Fprintf(w, "\n%s\n", strings.ReplaceAll(columns, ",", "\t"))
	}
	for _, row := range rows {
		Row(w, row...)
	}
}

// Since returns the time since t, in whole seconds.
func Since(t time.Time) time.Duration { return time.Since(t).Round(time.Second) }

// Latency formats a latency to about three digits. It returns "" for zero, which means unknown.
func Latency(latency time.Duration) string {
	if latency == 0 {
		return ""
	}
	unit := time.Nanosecond
	for latency >= 1000*unit {
		unit *= 10
	}
	return latency.Round(unit).String()
}

// Rate formats a count per second.
func Rate(perSecond float64) string { return fmt.Sprintf("%.0f", perSecond) }

// Throughput formats bytes per second.
func Throughput(perSecond float64) string { return Size(int64(perSecond)) + "/s" }

// Aligned calls write, and aligns the tab-separated columns of what it writes.
func Aligned(out io.Writer, write func(io.Writer)) error {
	buffered := bufio.NewWriter(out) // A tabwriter makes one write for each cell and each gap.
	w := tabwriter.NewWriter(buffered, 0, 0, 2, ' ', 0)
	write(w)
	return cmp.Or(w.Flush(), buffered.Flush())
}
