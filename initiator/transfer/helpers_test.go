package transfer

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
)

const (
	targetName = "iqn.2026-01.test.lab:disk"
	mib        = 1 << 20
	// testTimeout ends a test that would otherwise hang.
	testTimeout = time.Minute
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func failsWith(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got %v, want %v", err, want)
	}
}

func says(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got %v, want an error with %q", err, want)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func below[T cmp.Ordered](t *testing.T, what string, got, limit T) {
	t.Helper()
	if got >= limit {
		t.Errorf("%s: got %v, want under %v", what, got, limit)
	}
}

func same(t *testing.T, what string, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatalf("%s has the wrong bytes", what)
	}
}

func random(seed uint64, n int) []byte {
	data, generator := make([]byte, n), rand.NewPCG(seed, 0)
	_, _ = rand.NewChaCha8([32]byte{byte(generator.Uint64()), byte(generator.Uint64()), byte(generator.Uint64())}).Read(data)
	return data
}

// sparseFile makes a file with the same data at each of the offsets.
func sparseFile(t *testing.T, size int64, data []byte, offsets ...int64) string {
	file, err := os.Create(filepath.Join(t.TempDir(), "image"))
	must(t, err)
	defer file.Close()
	must(t, file.Truncate(size))
	for _, offset := range offsets {
		_, err := file.WriteAt(data, offset)
		must(t, err)
	}
	return file.Name()
}

func openFile(t *testing.T, path string) *backend.File {
	file, err := backend.OpenFile(path, backend.FileOptions{})
	must(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return file
}

// spy is a thin disk in a file, which counts what the target does to it.
type spy struct {
	backend.Backend
	file *backend.File
	// keepsData takes back the promise that unmapped blocks read as zeros.
	keepsData bool
	// before runs ahead of each read and write, and may fail it.
	before func(write bool, offset int64) error

	read, written, discarded, mappings atomic.Int64
}

func newSpy(t *testing.T, size int64) *spy {
	file := openFile(t, sparseFile(t, size, nil))
	return &spy{Backend: file, file: file, before: func(bool, int64) error { return nil }}
}

func (s *spy) ReadAt(p []byte, off int64) (int, error) {
	if err := s.before(false, off); err != nil {
		return 0, err
	}
	s.read.Add(int64(len(p)))
	return s.file.ReadAt(p, off)
}

func (s *spy) WriteAt(p []byte, off int64) (int, error) {
	if err := s.before(true, off); err != nil {
		return 0, err
	}
	s.written.Add(int64(len(p)))
	return s.file.WriteAt(p, off)
}

func (s *spy) Discard(off, length int64) error {
	s.discarded.Add(length)
	return s.file.Discard(off, length)
}

func (s *spy) Allocation(off int64) (bool, int64, error) {
	s.mappings.Add(1)
	return s.file.Allocation(off)
}

func (s *spy) Properties() backend.Properties {
	return backend.Properties{DiscardKeepsData: s.keepsData, Uncached: true}
}

func (s *spy) put(t *testing.T, data []byte, offsets ...int64) {
	for _, offset := range offsets {
		_, err := s.file.WriteAt(data, offset)
		must(t, err)
	}
}

func (s *spy) get(t *testing.T, offset int64, length int) []byte {
	data := make([]byte, length)
	_, err := s.file.ReadAt(data, offset)
	must(t, err)
	return data
}

type server struct{ *target.Server }

// serve numbers the disks from LUN 0.
func serve(t *testing.T, disks ...target.Disk) server {
	for i := range disks {
		disks[i].LUN, disks[i].Name = uint16(i), fmt.Sprint("disk", i)
	}
	s, err := target.Start(target.Config{
		Portals: []target.Portal{{Address: "127.0.0.1:0", Transports: []target.Transport{target.TCP, target.ISERTCP}}},
		Targets: []target.Target{{Name: targetName, Disks: disks}},
	})
	must(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return server{s}
}

func (s server) disk(scheme string, lun int) End {
	return Disk(fmt.Sprintf("%s://%v/%s/%d", scheme, s.Addrs()[0], targetName, lun))
}

// alone serves one disk from a target of its own.
func alone(t *testing.T, b backend.Backend) End {
	return serve(t, target.Disk{Backend: b}).disk("iscsi", 0)
}

func run(t *testing.T, from, to End, options Options) error {
	ctx, cancel := context.WithTimeout(t.Context(), testTimeout)
	defer cancel()
	options.Initiator.InitiatorName = "iqn.2026-01.test.lab:copier"
	return Copy(ctx, from, to, options)
}
