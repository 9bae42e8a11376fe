package storagefile

import (
	"errors"
	"io/fs"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// A pipe can be polled, as a file on FUSE can. Only a file in Go's epoll set takes a deadline.
func TestAFileStaysOutOfTheEpollSet(t *testing.T) {
	path := t.TempDir() + "/pipe"
	if _, err := Open(path, os.O_RDWR, 0); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing file gives %v", err)
	}
	if err := unix.Mkfifo(path, 0o600); err != nil {
		t.Fatal(err)
	}
	for _, flags := range []int{os.O_RDWR, os.O_RDONLY | unix.O_NONBLOCK} {
		file, err := Open(path, flags, 0)
		if err != nil {
			t.Fatal(err)
		}
		if err := file.SetDeadline(time.Now()); !errors.Is(err, os.ErrNoDeadline) {
			t.Errorf("with the flags %#x, setting a deadline gives %v", flags, err)
		}
		_ = file.Close()
	}
}
