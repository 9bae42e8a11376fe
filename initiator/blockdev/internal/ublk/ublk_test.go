package ublk

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
)

func TestDenialIsNotTakenForAnOldDriver(t *testing.T) {
	for _, c := range []struct {
		answer         error
		legacy, denied bool
	}{
		{nil, false, false},
		{unix.ENODEV, true, false},
		{unix.EOPNOTSUPP, true, false},
		{unix.EACCES, false, true},
		{unix.EPERM, false, true},
		{fmt.Errorf("set up io_uring: %w", unix.EPERM), false, true},
	} {
		d, err := driverFor(c.answer)
		if d.legacy != c.legacy || (err != nil) != c.denied || errors.Is(err, fs.ErrPermission) != c.denied {
			t.Errorf("%v: got %+v, %v", c.answer, d, err)
		}
	}
}

// The folder stands in for sysfs on a kernel that scans after the start has returned.
func TestAttachWaitsForALatePartitionScan(t *testing.T) {
	const timeout = 10 * time.Millisecond
	dir := t.TempDir()
	show := func(partscan, reads, inFlight int) {
		for name, text := range map[string]string{
			"partscan": fmt.Sprintln(partscan), "stat": fmt.Sprintf("%8d %8d\n", reads, 0), "inflight": fmt.Sprintf("%8d %8d\n", inFlight, 0),
		} {
			if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
	}
	synctest.Test(t, func(t *testing.T) {
		var returned chan struct{}
		await := func(done <-chan struct{}) {
			returned = make(chan struct{})
			go func() {
				defer close(returned)
				awaitPartitions(os.DevNull, dir, timeout, done)
			}()
		}
		after := func(span time.Duration, what string, want bool) {
			t.Helper()
			time.Sleep(span)
			synctest.Wait()
			got := false
			select {
			case <-returned:
				got = true
			default:
			}
			if got != want {
				t.Errorf("%s: returned is %v", what, got)
			}
		}

		show(0, 1, 0)
		await(nil)
		after(timeout/2, "udev has read, but the scan has not begun", false)
		show(1, 0, 1)
		after(3*timeout, "the scan waits for the disk", false)
		show(1, 1, 0)
		after(timeout/2, "the scan has read", true)

		show(1, 0, 0)
		await(nil)
		after(2*timeout, "the kernel reads no tables", true)

		show(1, 0, 1)
		done := make(chan struct{})
		await(done)
		close(done)
		after(0, "the server has ended", true)
	})
}
