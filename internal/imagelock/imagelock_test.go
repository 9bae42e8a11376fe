package imagelock

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func want(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func newImage(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "disk.img")
	want(t, os.WriteFile(path, make([]byte, 1<<20), 0o600), nil)
	return path
}

func open(t *testing.T, path string) *os.File {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	want(t, err, nil)
	t.Cleanup(func() { _ = file.Close() })
	return file
}

func TestOnlyReadersShare(t *testing.T) {
	for _, first := range []Access{Read, Write} {
		for _, second := range []Access{Read, Write} {
			path := newImage(t)
			holder, other := open(t, path), open(t, path)
			want(t, Lock(holder, first), nil)
			if first == Read && second == Read {
				want(t, Check(other, second), nil)
				want(t, Lock(other, second), nil)
				continue
			}
			want(t, Check(other, second), ErrInUse)
			want(t, Lock(other, second), ErrInUse)
			want(t, holder.Close(), nil)
			want(t, Lock(other, second), nil)
		}
	}
}

func TestOtherKindsOfLockAreHonoured(t *testing.T) {
	path := newImage(t)
	want(t, unix.Flock(int(open(t, path).Fd()), unix.LOCK_EX), nil)
	want(t, Lock(open(t, path), Read), ErrInUse)

	path = newImage(t)
	want(t, unix.FcntlFlock(open(t, path).Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK}), nil)
	want(t, Check(open(t, path), Read), nil)
	want(t, Lock(open(t, path), Write), ErrInUse)
}

func TestOnlyFilesAndBlockDevicesAreLocked(t *testing.T) {
	want(t, Lock(open(t, os.DevNull), Write), nil)
	want(t, Lock(open(t, os.DevNull), Write), nil)
}

func needQEMU(t *testing.T) {
	if _, err := exec.LookPath("qemu-io"); err != nil {
		t.Skip("needs qemu-utils")
	}
}

func TestQEMUHonoursOurLocks(t *testing.T) {
	needQEMU(t)
	for _, c := range []struct {
		command                    []string
		besideReader, besideWriter bool
	}{
		{[]string{"qemu-io", "-f", "raw", "-c", "write 0 512", "IMAGE"}, false, false},
		{[]string{"qemu-img", "resize", "-f", "raw", "IMAGE", "2M"}, false, false},
		{[]string{"qemu-img", "create", "-f", "raw", "IMAGE", "2M"}, false, false},
		{[]string{"qemu-img", "info", "-U", "IMAGE"}, true, true},
		{[]string{"qemu-io", "-r", "-f", "raw", "-c", "read 0 512", "IMAGE"}, true, true},
	} {
		for access, allowed := range map[Access]bool{Read: c.besideReader, Write: c.besideWriter} {
			path := newImage(t)
			want(t, Lock(open(t, path), access), nil)
			command := exec.Command(c.command[0])
			for _, arg := range c.command[1:] {
				if arg == "IMAGE" {
					arg = path
				}
				command.Args = append(command.Args, arg)
			}
			output, err := command.CombinedOutput()
			if (err == nil) != allowed || !allowed && !strings.Contains(string(output), "lock") {
				t.Errorf("%q beside access %d gives %v: %s", c.command, access, err, output)
			}
		}
	}
}

// holdInQEMU returns once qemu-io has the image open, which lasts until the test ends.
func holdInQEMU(t *testing.T, args ...string) {
	command := exec.Command("qemu-io", args...)
	input, err := command.StdinPipe()
	want(t, err, nil)
	output, err := command.StdoutPipe()
	want(t, err, nil)
	want(t, command.Start(), nil)
	t.Cleanup(func() {
		_ = input.Close()
		_ = command.Wait()
	})
	fmt.Fprintln(input, "length")
	_, err = bufio.NewReader(output).ReadString('\n')
	want(t, err, nil)
}

func TestWeHonourQEMUsLocks(t *testing.T) {
	needQEMU(t)
	written := newImage(t)
	holdInQEMU(t, "-f", "raw", written)
	for _, access := range []Access{Read, Write} {
		file := open(t, written)
		want(t, Lock(file, access), ErrInUse)
		want(t, file.Close(), nil)
	}

	// A reader of a qcow2 image denies writes to others.
	read := newImage(t)
	want(t, exec.Command("qemu-img", "create", "-f", "qcow2", read, "1M").Run(), nil)
	holdInQEMU(t, "-r", "-f", "qcow2", read)
	want(t, Check(open(t, read), Read), nil)
	want(t, Lock(open(t, read), Write), ErrInUse)
}
