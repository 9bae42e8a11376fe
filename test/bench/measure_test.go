// Package bench measures the programs beside their peers. Run it with `make bench`, on a quiet machine.
package bench

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/test/internal/rig"
)

var (
	imageDir = flag.String("dir", "/dev/shm", "the folder for the disks' files")
	runTime  = flag.Duration("time", 3*time.Second, "the length of one run, in whole seconds")
	rounds   = flag.Int("rounds", 3, "how many runs each median is taken from")
	chart    = flag.String("chart", "", "where BenchmarkPeers writes its chart")
)

const imageSize = 256 << 20

// image returns a file of random bytes that the page cache holds.
func image(b *testing.B) string {
	b.Helper()
	file, err := os.CreateTemp(*imageDir, "bench")
	rig.Check(b, err)
	defer file.Close()
	b.Cleanup(func() { os.Remove(file.Name()) })
	// Large writes would leave large folios, on which each small write costs much more.
	for page := range slices.Chunk(rig.Random(1, imageSize), os.Getpagesize()) {
		_, err = file.Write(page)
		rig.Check(b, err)
	}
	rig.Check(b, file.Sync())
	return file.Name()
}

func serve(b *testing.B, disk string) *rig.Process {
	b.Helper()
	return rig.ServeProcess(b, "--listen", "127.0.0.1:0", disk)
}

func procFile(b *testing.B, pid int, name string) string {
	b.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	rig.Check(b, err)
	return string(text)
}

func number(b *testing.B, text string) float64 {
	b.Helper()
	value, err := strconv.ParseFloat(text, 64)
	rig.Check(b, err)
	return value
}

// cpuTime returns the user and system time of a process.
func cpuTime(b *testing.B, pid int) time.Duration {
	b.Helper()
	const schedulerTime = 2 // With a process's identifier, this names the clock of clock_getcpuclockid(3).
	var reading unix.Timespec
	rig.Check(b, unix.ClockGettime(int32(^pid<<3|schedulerTime), &reading))
	return time.Duration(reading.Nano())
}

// statusKiB returns one of the sizes in a process's status, such as RssAnon.
func statusKiB(b *testing.B, pid int, name string) float64 {
	b.Helper()
	_, rest, _ := strings.Cut(procFile(b, pid, "status"), name+":")
	return number(b, strings.Fields(rest)[0])
}

// result is one run: its I/Os per second, and the target's CPU time for each in microseconds.
type result struct{ iops, cpu float64 }

func measure(b *testing.B, pid int, run func() (iops float64)) result {
	b.Helper()
	cpu, start := cpuTime(b, pid), time.Now()
	iops := run()
	return result{iops, float64((cpuTime(b, pid) - cpu).Microseconds()) / (iops * time.Since(start).Seconds())}
}

// median returns the middle one of a value from each round.
func median(value func(round int) float64) float64 {
	values := make([]float64, *rounds)
	for i := range values {
		values[i] = value(i)
	}
	slices.Sort(values)
	return values[len(values)/2]
}
