package attach

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestVectoredIO(t *testing.T) { scatteredBuffersWork(loopMachine(t)) }

// scatteredBuffersWork does direct I/O on 4096-byte blocks from buffers that are aligned only to 512.
func scatteredBuffersWork(m *machine) {
	const block, total, stride, maxVectors = 4096, 2 * mib, 2 * 4096, 1024
	t := m.t
	s := serve(t, 8*mib, "--block-size", "4096")
	file, err := os.OpenFile(m.attach(s.url), os.O_RDWR|unix.O_DIRECT, 0)
	rig.Check(t, err)
	defer file.Close()
	memory, err := unix.Mmap(-1, 0, maxVectors*stride, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	rig.Check(t, err)
	defer func() { _ = unix.Munmap(memory) }()

	for i, shape := range []struct{ skip, size int }{{512, block}, {block - 512, block}, {1536, 3 * block}, {block - 512, 1024}, {512, 512}} {
		var vectors [][]byte
		for at := 0; len(vectors) < min(total/shape.size, maxVectors); at += (shape.size + block - 1) / block * stride {
			vectors = append(vectors, memory[at+shape.skip:][:shape.size])
		}
		want := rig.Random(uint64(i), len(vectors)*shape.size)
		for n, vector := range vectors {
			copy(vector, want[n*shape.size:])
		}
		_, err := unix.Pwritev(int(file.Fd()), vectors, block)
		if errors.Is(err, unix.EINVAL) && shape.size < block {
			continue // Only newer kernels take a buffer that is shorter than a block.
		}
		rig.Check(t, err)
		rig.Same(t, "the image", stored(t, s.image, len(want), block), want)
		clear(memory)
		_, err = unix.Preadv(int(file.Fd()), vectors, block)
		rig.Check(t, err)
		rig.Same(t, "what was read", slices.Concat(vectors...), want)
	}
}

// failing is a backend whose writes fail with an error that the test sets.
type failing struct {
	backend.Backend
	errno atomic.Uintptr
}

func (f *failing) WriteAt(p []byte, offset int64) (int, error) {
	if errno := f.errno.Load(); errno != 0 {
		return 0, unix.Errno(errno)
	}
	return f.Backend.WriteAt(p, offset)
}

func TestErrorsKeepTheirCause(t *testing.T) { errorsKeepTheirCause(loopMachine(t)) }

func errorsKeepTheirCause(m *machine) {
	t := m.t
	disk := &failing{Backend: rig.Memory(t, 8*mib)}
	url := rig.Serve(t, rig.Disks(disk)).URL("iscsi", 0)
	device, data := m.attach(url), make([]byte, mib)
	gives := func(want, got error) {
		t.Helper()
		if !errors.Is(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
	for _, errno := range []unix.Errno{unix.ENOSPC, unix.EIO} {
		disk.errno.Store(uintptr(errno))
		gives(errno, writeAt(device, data, 0))
		if errno == unix.ENOSPC {
			rig.Eventually(t, "the log has the cause", func() bool {
				log, _ := os.ReadFile(filepath.Join(m.state, "attach", m.only().Name, "log"))
				return strings.Contains(string(log), "storage is full")
			})
		}
	}
	disk.errno.Store(0)
	gives(nil, writeAt(device, data, 0))

	m.run("reservation", "register", "--isid", "80000000000b", "--key", "b2", url)
	m.run("reservation", "reserve", "--isid", "80000000000b", "--key", "b2", "--type", "exclusive-access", url)
	gives(unix.EBADE, writeAt(device, data, 0))
	gives(unix.EBADE, direct(device, false, data, 0))
}
