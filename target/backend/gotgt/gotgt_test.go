package gotgt_test

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/gostor/gotgt/pkg/api"
	"github.com/gostor/gotgt/pkg/scsi"

	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/backend/gotgt"
)

// remote is a RemoteBackingStore that touches no buffer, and answers as call does.
type remote struct{ call func(n int) (int, error) }

func (r remote) ReadAt(p []byte, _ int64) (int, error)  { return r.call(len(p)) }
func (r remote) WriteAt(p []byte, _ int64) (int, error) { return r.call(len(p)) }
func (r remote) Sync() (int, error)                     { return r.call(0) }
func (r remote) Unmap(int64, int64) (int, error)        { return r.call(0) }

func wrap(t *testing.T, options gotgt.Options, call func(n int) (int, error)) backend.Backend {
	options.Size = 4096
	b, err := gotgt.Wrap(remote{call}, options)
	if err != nil {
		t.Fatal(err)
	}
	return b
}

// everyCall reads, writes, syncs and discards.
func everyCall(b backend.Backend, off int64) []error {
	_, read := b.ReadAt(make([]byte, 512), off)
	_, write := b.WriteAt(make([]byte, 512), off)
	return []error{read, write, b.Sync(), b.(backend.Discarder).Discard(off, 512)}
}

func TestOutcomes(t *testing.T) {
	works := func(n int) (int, error) { return n, nil }
	unmap := gotgt.Options{Unmap: true}
	for name, c := range map[string]struct {
		options gotgt.Options
		call    func(int) (int, error)
		off     int64
		want    []error
	}{
		"defaults":  {call: works, want: []error{nil, nil, nil, errors.ErrUnsupported}},
		"unmap":     {unmap, works, 3584, []error{nil, nil, nil, nil}},
		"outside":   {unmap, works, 3585, []error{syscall.EINVAL, syscall.EINVAL, nil, syscall.EINVAL}},
		"read-only": {gotgt.Options{Unmap: true, ReadOnly: true}, works, 0, []error{nil, syscall.EROFS, nil, errors.ErrUnsupported}},
		"short":     {unmap, func(n int) (int, error) { return n / 2, nil }, 0, []error{io.ErrUnexpectedEOF, io.ErrShortWrite, nil, nil}},
		"failing":   {unmap, func(n int) (int, error) { return n, syscall.EIO }, 0, slices.Repeat([]error{syscall.EIO}, 4)},
	} {
		if got := everyCall(wrap(t, c.options, c.call), c.off); !slices.EqualFunc(got, c.want, errors.Is) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestCallsTakeTurns(t *testing.T) {
	calls := 0 // The race detector watches it.
	b := wrap(t, gotgt.Options{Unmap: true}, func(n int) (int, error) {
		before := calls
		runtime.Gosched()
		calls = before + 1
		return n, nil
	})
	var callers sync.WaitGroup
	for range 50 {
		callers.Go(func() { everyCall(b, 0) })
	}
	callers.Wait()
	if calls != 200 {
		t.Errorf("counted %d calls of 200", calls)
	}
}

func TestConcurrentCallsOverlap(t *testing.T) {
	var arrived, callers sync.WaitGroup
	arrived.Add(2)
	b := wrap(t, gotgt.Options{Concurrent: true}, func(int) (int, error) {
		arrived.Done()
		arrived.Wait()
		return 0, nil
	})
	for range 2 {
		callers.Go(func() { _ = b.Sync() })
	}
	callers.Wait()
}

func TestSkippedHolesReadAsZeros(t *testing.T) {
	b, p := wrap(t, gotgt.Options{}, func(n int) (int, error) { return n, nil }), []byte("another command's data")
	if _, err := b.ReadAt(p, 0); err != nil || len(bytes.Trim(p, "\x00")) != 0 {
		t.Errorf("read %q, %v", p, err)
	}
}

func TestFileStore(t *testing.T) {
	path := filepath.Join(t.TempDir(), "disk")
	if err := os.WriteFile(path, []byte("0123456789"), 0o600); err != nil {
		t.Fatal(err)
	}
	b, err := gotgt.Open("file", path, gotgt.Options{})
	if err != nil {
		t.Fatal(err)
	}
	got := make([]byte, 6)
	_, write := b.WriteAt([]byte("ab"), 3)
	_, read := b.ReadAt(got, 1)
	if err := errors.Join(write, read, b.Sync(), os.Truncate(path, 5)); err != nil || string(got) != "12ab56" || b.Size() != 10 {
		t.Errorf("read %q of %d bytes, %v", got, b.Size(), err)
	}
	if _, err := b.ReadAt(got, 1); err == nil {
		t.Error("read past the end of a file that was cut short")
	}
	if err := b.Close(); err != nil || b.Sync() == nil {
		t.Errorf("the store is not closed: %v", err)
	}
	for _, c := range []struct {
		store, path string
		size        int64
		want        string
	}{
		{"", path, 0, `such as "file"`},
		{"tape", path, 0, `such as "file"`},
		{"file", path + "x", 0, "no such file"},
		{"file", path, 6, "it has 5 bytes"},
		{"null", path, 0, "it has 0 bytes"},
	} {
		if _, err := gotgt.Open(c.store, c.path, gotgt.Options{Size: c.size}); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

// plugin is a BackingStore of 5 GiB that notes what it is given.
type plugin struct {
	api.BackingStore
	written  []byte
	unmapped []api.UnmapBlockDescriptor
}

func (*plugin) Open(*api.SCSILu, string) error             { return nil }
func (*plugin) Size(*api.SCSILu) uint64                    { return 5 << 30 }
func (*plugin) Read(int64, int64) ([]byte, error)          { return nil, nil }
func (p *plugin) Write(data []byte, _ int64) error         { p.written = data; return nil }
func (p *plugin) Unmap(r []api.UnmapBlockDescriptor) error { p.unmapped = r; return nil }

func TestRegisteredStore(t *testing.T) {
	store := new(plugin)
	scsi.RegisterBackingStore("plugin", func() (api.BackingStore, error) { return store, nil })
	b, err := gotgt.Open("plugin", "", gotgt.Options{Unmap: true})
	if err != nil {
		t.Fatal(err)
	}
	if p := b.(backend.Describer).Properties(); p.FullyProvisioned || !p.DiscardKeepsData {
		t.Errorf("properties are %+v", p)
	}
	p := []byte("lent")
	if _, err := b.WriteAt(p, 0); err != nil {
		t.Error(err)
	}
	if _, err := b.ReadAt(p, 0); !errors.Is(err, io.ErrUnexpectedEOF) || string(store.written) != "lent" {
		t.Errorf("an empty read gives %v, and the store holds %q", err, store.written)
	}
	want := []api.UnmapBlockDescriptor{{Offset: 512, TL: 2 << 30}, {Offset: 512 + 2<<30, TL: 2 << 30}, {Offset: 512 + 4<<30, TL: 512}}
	if err := b.(backend.Discarder).Discard(512, 4<<30+512); err != nil || !slices.Equal(store.unmapped, want) {
		t.Errorf("unmapped %v, %v", store.unmapped, err)
	}
}
