package backend_test

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/target/backend"
)

// loopDevice returns a new block device, which goes away after the test.
func loopDevice(t *testing.T) string {
	control, err := os.Open("/dev/loop-control")
	if err != nil {
		t.Skipf("no loop devices: %v", err)
	}
	defer control.Close()
	image := must(os.Create(filepath.Join(t.TempDir(), "image")))
	defer image.Close()
	if err := image.Truncate(size); err != nil {
		t.Fatal(err)
	}
	for {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			t.Skipf("no free loop device: %v", err)
		}
		device, err := os.OpenFile(fmt.Sprint("/dev/loop", number), os.O_RDWR, 0)
		if err != nil {
			t.Skipf("no loop device: %v", err)
		}
		t.Cleanup(func() { device.Close() })
		config := unix.LoopConfig{Fd: uint32(image.Fd()), Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR}}
		switch err := unix.IoctlLoopConfigure(int(device.Fd()), &config); {
		case err == nil:
			return device.Name()
		case !errors.Is(err, unix.EBUSY): // else another process took it first
			t.Skipf("cannot set up a loop device: %v", err)
		}
	}
}

func wantRefusal(t *testing.T, path string, options backend.FileOptions, want string) {
	t.Helper()
	f, err := backend.OpenFile(path, options)
	if err == nil {
		f.Close()
	}
	if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), fmt.Sprintf("%q", path)) || strings.Contains(err.Error(), "\n") {
		t.Errorf("got %v, want one line with %q and the path", err, want)
	}
}

func TestOpenFileRefusals(t *testing.T) {
	dir := t.TempDir()
	empty, pipe, missing := filepath.Join(dir, "empty"), filepath.Join(dir, "pipe"), filepath.Join(dir, "miss\ning")
	if err := errors.Join(os.WriteFile(empty, nil, 0o600), unix.Mkfifo(pipe, 0o600)); err != nil {
		t.Fatal(err)
	}
	wantRefusal(t, dir, backend.FileOptions{}, "directory")
	wantRefusal(t, empty, backend.FileOptions{}, "empty")
	wantRefusal(t, pipe, backend.FileOptions{ReadOnly: true}, "pipe")
	wantRefusal(t, os.DevNull, backend.FileOptions{}, "character device")
	wantRefusal(t, missing, backend.FileOptions{}, "give a size")
	wantRefusal(t, missing, backend.FileOptions{CreateSize: -1}, "above zero")
	if _, err := backend.OpenFile(missing, backend.FileOptions{}); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("a missing file gives %v", err)
	}
}

func TestHeldFileIsRefused(t *testing.T) {
	dir := t.TempDir()
	path, readOnly := filepath.Join(dir, "disk"), backend.FileOptions{ReadOnly: true}
	writer := fileIn(dir)
	wantRefusal(t, path, backend.FileOptions{}, "in use")
	wantRefusal(t, path, readOnly, "in use")
	if _, err := backend.OpenFile(path, readOnly); !errors.Is(err, backend.ErrInUse) {
		t.Errorf("got %v, want ErrInUse", err)
	}
	writer.Close()

	defer must(backend.OpenFile(path, readOnly)).Close()
	reader := must(backend.OpenFile(path, readOnly))
	defer reader.Close()
	wantRefusal(t, path, backend.FileOptions{}, "in use")
	for how := range 5 {
		if err := change(reader, how, make([]byte, 512), 0); !errors.Is(err, unix.EROFS) {
			t.Errorf("change %d of a read-only file gives %v", how, err)
		}
	}
}

func TestHeldDeviceIsRefused(t *testing.T) {
	path := loopDevice(t)
	defer must(backend.OpenFile(path, backend.FileOptions{})).Close()
	wantRefusal(t, path, backend.FileOptions{}, "in use")
}

func TestCreateSizeNeverResizes(t *testing.T) {
	dir := t.TempDir()
	fileIn(dir).Close()
	f := must(backend.OpenFile(filepath.Join(dir, "disk"), backend.FileOptions{CreateSize: 4096}))
	defer f.Close()
	if f.Size() != size {
		t.Errorf("size is %d", f.Size())
	}
}

func TestTruncatedFileStaysShort(t *testing.T) {
	dir := tmpfsDir(t)
	f := fileIn(dir)
	defer f.Close()
	if err := os.Truncate(filepath.Join(dir, "disk"), 6000); err != nil {
		t.Fatal(err)
	}
	p := make([]byte, 4096)
	if _, err := f.ReadAt(p, 4096); err == nil || f.TryReadAt(p, 4096) {
		t.Error("read past the end")
	}
	if _, _, err := f.Allocation(8192); err == nil {
		t.Error("what was cut off counts as a hole")
	}
	for how := range 5 {
		if change(f, how, p, 1<<20) == nil || f.Size() != 6000 {
			t.Errorf("change %d past the end succeeded, and the size is %d", how, f.Size())
		}
	}
}

func TestDiscardFreesSpace(t *testing.T) {
	dir := tmpfsDir(t)
	f := fileIn(dir)
	defer f.Close()
	must(f.WriteAt(bytes.Repeat([]byte{1}, size), 0))
	var stat unix.Stat_t
	if err := errors.Join(f.Discard(0, size), unix.Stat(filepath.Join(dir, "disk"), &stat)); err != nil || stat.Blocks != 0 {
		t.Errorf("%d sectors left, %v", stat.Blocks, err)
	}
}

func TestSizeFollowsTheFile(t *testing.T) {
	for _, dir := range []string{t.TempDir(), tmpfsDir(t)} {
		f, last := fileIn(dir), []byte("last")
		defer f.Close()
		if err := os.Truncate(filepath.Join(dir, "disk"), 2*size); err != nil || f.Size() != 2*size {
			t.Fatalf("size is %d after growing from outside, %v", f.Size(), err)
		}
		for _, want := range []int64{3 * size, size / 2} {
			if err := f.Resize(want); err != nil || f.Size() != want {
				t.Fatalf("size is %d, want %d, %v", f.Size(), want, err)
			}
			must(f.WriteAt(last, want-4))
			if _, err := f.WriteAt(last, want-3); err == nil {
				t.Errorf("wrote past %d", want)
			}
		}
		if f.Resize(0) == nil || f.Size() != size/2 {
			t.Errorf("resized to %d", f.Size())
		}
	}
}

func TestResizeRefusals(t *testing.T) {
	dir := t.TempDir()
	fileIn(dir).Close()
	reader := must(backend.OpenFile(filepath.Join(dir, "disk"), backend.FileOptions{ReadOnly: true}))
	defer reader.Close()
	if err := reader.Resize(2 * size); !errors.Is(err, unix.EROFS) {
		t.Errorf("a read-only file gives %v", err)
	}
	device := must(backend.OpenFile(loopDevice(t), backend.FileOptions{}))
	defer device.Close()
	if err := device.Resize(2 * size); !errors.Is(err, errors.ErrUnsupported) || device.Resize(size) != nil {
		t.Errorf("a device gives %v", err)
	}
}

func directFile(t *testing.T, path string) *backend.File {
	f, err := backend.OpenFile(path, backend.FileOptions{CreateSize: size, Direct: true})
	if err != nil && strings.Contains(err.Error(), "no direct I/O") {
		t.Skip(err)
	}
	return must(f, err)
}

// Writers that share sectors, and one longer than the bounce buffer.
func TestDirectWritesKeepTheirNeighbours(t *testing.T) {
	path := filepath.Join(t.TempDir(), "disk")
	f := directFile(t, path)
	defer f.Close()
	var want []byte
	var writers sync.WaitGroup
	for i, length := range append(bytes.Repeat([]byte{100}, 64), 0) {
		data, off := bytes.Repeat([]byte{byte(i + 1)}, cmp.Or(int(length), 600001)), int64(len(want))
		want = append(want, data...)
		writers.Go(func() { must(f.WriteAt(data, off)) })
	}
	writers.Wait()
	got := make([]byte, len(want))
	must(f.ReadAt(got[1:], 1))
	if !bytes.Equal(got[1:], want[1:]) || !bytes.HasPrefix(must(os.ReadFile(path)), append(want, 0)) {
		t.Error("wrong bytes")
	}
}
