package backend_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/goiser/goiser/target/backend"
)

const size = 4 << 20

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func fileIn(dir string) *backend.File {
	return must(backend.OpenFile(filepath.Join(dir, "disk"), backend.FileOptions{CreateSize: size}))
}

func tmpfsDir(t *testing.T) string {
	dir, err := os.MkdirTemp("/dev/shm", "backend") //nolint:usetesting // It must be on tmpfs.
	if err != nil {
		t.Skipf("no tmpfs: %v", err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}

// TestBehaviour is the suite that every backend passes.
func TestBehaviour(t *testing.T) {
	for name, open := range map[string]func(*testing.T) backend.Backend{
		"null":   func(*testing.T) backend.Backend { return backend.NewNull(size) },
		"memory": func(*testing.T) backend.Backend { return must(backend.NewMemory(size)) },
		"file":   func(t *testing.T) backend.Backend { return fileIn(t.TempDir()) },
		"tmpfs":  func(t *testing.T) backend.Backend { return fileIn(tmpfsDir(t)) },
		"direct": func(t *testing.T) backend.Backend { return directFile(t, filepath.Join(t.TempDir(), "disk")) },
		"device": func(t *testing.T) backend.Backend {
			return must(backend.OpenFile(loopDevice(t), backend.FileOptions{}))
		},
	} {
		for part, test := range map[string]func(*testing.T, backend.Backend){
			"history": testHistory, "bounds": testBounds, "holes": testHoles, "inline": testInline,
		} {
			t.Run(name+"/"+part, func(t *testing.T) {
				b := open(t)
				test(t, b)
				if err := errors.Join(b.Sync(), b.Close()); err != nil {
					t.Error(err)
				}
			})
		}
	}
}

// testHistory changes unaligned ranges in every way that the backend has, and
// compares it with a slice.
func testHistory(t *testing.T, b backend.Backend) {
	source := rand.NewChaCha8([32]byte{1})
	random := rand.New(source)
	_, forgets := b.(*backend.Null)
	model := make([]byte, size)
	for step := range 300 {
		data := make([]byte, 1+random.IntN(20000))
		off := random.Int64N(100000)
		if step%2 == 0 {
			off = size - int64(len(data)) - off/2&^0x3fff
		}
		_, _ = source.Read(data)
		err := change(b, random.IntN(5), data, off)
		if errors.Is(err, errors.ErrUnsupported) {
			_, err = b.WriteAt(data, off)
		}
		if err != nil {
			t.Fatalf("step %d: %v", step, err)
		}
		if !forgets {
			copy(model[off:], data)
		}
		from, to := max(0, off-5000), min(size, off+25000)
		got := bytes.Repeat([]byte{0xee}, int(to-from))
		if step%3 == 0 || !b.(backend.TryReader).TryReadAt(got, from) {
			must(b.ReadAt(got, from))
		}
		if !bytes.Equal(got, model[from:to]) {
			t.Fatalf("step %d: wrong bytes around %d+%d", step, off, len(data))
		}
	}
}

// change writes data, or zeroes it and its range.
func change(b backend.Backend, how int, data []byte, off int64) (err error) {
	if d, ok := b.(backend.Discarder); ok && how == 0 {
		clear(data)
		return d.Discard(off, int64(len(data)))
	}
	if z, ok := b.(backend.Zeroer); ok && how == 1 {
		clear(data)
		return z.WriteZeroes(off, int64(len(data)))
	}
	if w, ok := b.(backend.DurableWriter); ok && how == 2 {
		_, err = w.WriteDurableAt(data, off)
	} else if how == 3 || !b.(backend.TryWriter).TryWriteAt(data, off) {
		_, err = b.WriteAt(data, off)
	}
	return err
}

func testBounds(t *testing.T, b backend.Backend) {
	if b.Size() != size {
		t.Errorf("size is %d", b.Size())
	}
	p := make([]byte, 1024)
	for _, off := range []int64{-512, size - 512, size, 1<<63 - 512} {
		if _, err := b.ReadAt(p, off); err == nil || b.(backend.TryReader).TryReadAt(p, off) {
			t.Errorf("read at %d", off)
		}
		for how := range 5 {
			if change(b, how, p, off) == nil {
				t.Errorf("change %d at %d succeeded", how, off)
			}
		}
	}
}

func testHoles(t *testing.T, b backend.Backend) {
	mapper, ok := b.(backend.Mapper)
	if !ok || b.(backend.Describer).Properties().FullyProvisioned || t.Name() == "TestBehaviour/device/holes" {
		t.Skip("this backend reports no holes")
	}
	const m = 1 << 20
	must(b.WriteAt(bytes.Repeat([]byte{1}, 3*m), 0))
	if err := errors.Join(b.Sync(), b.(backend.Discarder).Discard(m, m)); err != nil {
		t.Fatal(err)
	}
	for i, want := range []bool{true, false, true, false} {
		allocated, length, err := mapper.Allocation(int64(i)*m + 100)
		if err != nil || allocated != want || length != m-100 {
			t.Errorf("MiB %d: allocated %v for %d bytes, %v", i, allocated, length, err)
		}
	}
}

func testInline(t *testing.T, b backend.Backend) {
	reader, writer, p := b.(backend.TryReader), b.(backend.TryWriter), make([]byte, 4096)
	var read, wrote bool
	if n := testing.AllocsPerRun(100, func() { wrote, read = writer.TryWriteAt(p, 0), reader.TryReadAt(p, 0) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
	mayWait := slices.Contains([]string{"file", "direct", "device"}, strings.Split(t.Name(), "/")[1])
	if !mayWait && (!read || !wrote) {
		t.Errorf("read inline: %v; wrote inline: %v", read, wrote)
	}
}

func TestMemorySizeIsChecked(t *testing.T) {
	for _, size := range []int64{0, -1, 1 << 62} {
		if _, err := backend.NewMemory(size); err == nil {
			t.Errorf("made a disk of %d bytes", size)
		}
	}
}
