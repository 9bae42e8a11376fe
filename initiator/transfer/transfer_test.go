package transfer

import (
	"errors"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target/backend"
)

// The disk answers nothing until it has the whole depth of commands at once.
func TestDepthIsInFlight(t *testing.T) {
	const depth, size = 24, 64 * cellSize
	data := random(1, size)
	gated := func() *spy {
		disk, full := newSpy(t, size), make(chan struct{})
		var arrived atomic.Int32
		disk.before = func(bool, int64) error {
			if arrived.Add(1) == depth {
				close(full)
			}
			select {
			case <-full:
				return nil
			case <-time.After(testTimeout / 4):
				return errors.New("too few commands are in flight")
			}
		}
		disk.put(t, data, 0)
		return disk
	}
	options := Options{Initiator: initiator.Options{Depth: depth}}
	must(t, run(t, Path(sparseFile(t, size, data, 0)), alone(t, gated()), options))
	must(t, run(t, alone(t, gated()), Path(filepath.Join(t.TempDir(), "out")), options))
	must(t, run(t, alone(t, gated()), alone(t, gated()), options))
}

func TestRingFitsLockedMemory(t *testing.T) {
	tcp, rdma, file := Disk("iser+tcp://host/"+targetName+"/0"), Disk("iser://host/"+targetName+"/0"), Path("file")
	for name, c := range map[string]struct {
		from, to       End
		lockable, want int
	}{
		"nothing is pinned": {file, tcp, 8 * mib, 128 + spareSlots},
		"two disks":         {tcp, rdma, math.MaxInt, 256 + spareSlots},
		"one is pinned":     {rdma, file, 8 * mib, 12},
		"two are pinned":    {rdma, rdma, 8 * mib, 8},
		"too little":        {rdma, file, 64 << 10, minSlots},
	} {
		slots, err := ringSlots(128, c.lockable, c.from, c.to)
		must(t, err)
		equal(t, name, slots, c.want)
	}
}

// Any work for each cell of these holes would outlast the test's timeout.
func TestHolesAreNeitherReadNorWritten(t *testing.T) {
	const size = 8 << 40
	data, islands := random(1, 4096), []int64{0, 5*cellSize + 512, 3 << 40, size - 4096}
	const stale = 2<<40 + 7*cellSize
	first, second := newSpy(t, size), newSpy(t, size)
	first.put(t, data, stale)
	out := filepath.Join(t.TempDir(), "out")
	ends := []End{Path(sparseFile(t, size, data, islands...)), alone(t, first), alone(t, second), Path(out)}

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for i := range ends[1:] {
		must(t, run(t, ends[i], ends[i+1], Options{Verify: true}))
	}
	runtime.ReadMemStats(&after)
	below(t, "bytes allocated", after.TotalAlloc-before.TotalAlloc, 64*mib)

	cells := int64(len(islands) * cellSize)
	for _, disk := range []*spy{first, second} {
		equal(t, "bytes written", disk.written.Load(), cells)
		equal(t, "bytes read to verify and to copy", disk.read.Load(), 2*cells)
	}
	equal(t, "bytes discarded on the first disk", first.discarded.Load(), int64(len(data)))
	equal(t, "bytes discarded on the second disk", second.discarded.Load(), 0)
	back := &spy{file: openFile(t, out)}
	equal(t, "the file's size", back.file.Size(), size)
	for _, offset := range islands {
		same(t, "the data", back.get(t, offset, len(data)), data)
	}
	same(t, "what the first disk held", back.get(t, stale, len(data)), make([]byte, len(data)))
}

func TestHolesReachAStreamAsZerosWithoutBeingRead(t *testing.T) {
	const size, island = 16 * cellSize, 3 * cellSize
	disk, want := newSpy(t, size), make([]byte, size)
	copy(want[island:], random(1, cellSize))
	disk.put(t, want[island:][:cellSize], island)
	file, err := os.Create(filepath.Join(t.TempDir(), "out"))
	must(t, err)
	defer file.Close()
	must(t, run(t, alone(t, disk), Stream(file, "the stream"), Options{}))
	got, err := os.ReadFile(file.Name())
	must(t, err)
	same(t, "the stream", got, want)
	equal(t, "bytes read", disk.read.Load(), cellSize)
}

func TestUnmappedBlocksCountOnlyWithAPromiseOfZeros(t *testing.T) {
	const size = 16 * cellSize
	disk := newSpy(t, size)
	disk.keepsData = true
	url := alone(t, disk)
	must(t, run(t, url, Path(filepath.Join(t.TempDir(), "out")), Options{}))
	equal(t, "bytes read", disk.read.Load(), size)
	must(t, run(t, Path(sparseFile(t, size, nil)), url, Options{Verify: true}))
	equal(t, "bytes written", disk.written.Load(), size)
	equal(t, "bytes read", disk.read.Load(), 2*size)
	equal(t, "questions about holes", disk.mappings.Load(), 0)
}

// unmappable fails GET LBA STATUS.
type unmappable struct{ *spy }

func (unmappable) Allocation(int64) (bool, int64, error) { return false, 0, errors.New("no map") }

func TestDiskThatCannotTellItsHolesIsRead(t *testing.T) {
	const size = 16 * cellSize
	disk := newSpy(t, size)
	must(t, run(t, alone(t, unmappable{disk}), Path(filepath.Join(t.TempDir(), "out")), Options{}))
	equal(t, "bytes read", disk.read.Load(), size)
}

func TestVerifyFindsEachKindOfDifference(t *testing.T) {
	const size = 16 * cellSize
	data := random(1, cellSize)
	source := Path(sparseFile(t, size, data, 2*cellSize, 3*cellSize, 9*cellSize))
	for want, damage := range map[string]func(*spy){
		"786432 to 1048575":  func(s *spy) { s.put(t, []byte("changed"), 3*cellSize+9) },
		"1310720 to 1572863": func(s *spy) { s.put(t, []byte("in a hole"), 5*cellSize) },
		"3932160 to 4194303": func(s *spy) { s.put(t, []byte("after all data"), 15*cellSize) },
		"2359296 to 2621439": func(s *spy) { must(t, s.file.Discard(9*cellSize, cellSize)) },
	} {
		disk := newSpy(t, size)
		err := run(t, source, alone(t, disk), Options{Verify: true, Progress: func(p Progress) {
			if p == (Progress{Copying, size, size}) {
				damage(disk)
			}
		}})
		failsWith(t, err, ErrMismatch)
		says(t, err, want)
	}
}

// The count of allocations is for the whole process, the target included.
func TestCopyAllocatesNothingPerIO(t *testing.T) {
	const ios = 400
	from, to := alone(t, backend.NewNull(2*ios*cellSize)), alone(t, backend.NewNull(2*ios*cellSize))
	allocations := func(cells int64) float64 {
		return testing.AllocsPerRun(1, func() {
			must(t, run(t, from, to, Options{Length: new(cells * cellSize), WriteZeros: true}))
		})
	}
	below(t, "further allocations", allocations(2*ios)-allocations(ios), ios/2)
}

func TestBadOptionsAreNamed(t *testing.T) {
	disk, file := alone(t, newSpy(t, mib)), Path(sparseFile(t, mib, nil))
	for _, c := range []struct {
		option  string
		from    End
		options Options
	}{
		{"Offset", disk, Options{Offset: -1}},
		{"Offset", disk, Options{Offset: mib + 1}},
		{"Offset", file, Options{Offset: 1}},
		{"Length", disk, Options{Length: new(int64(-1))}},
		{"Length", file, Options{Length: new(int64(mib + 1))}},
	} {
		err := run(t, c.from, Path(filepath.Join(t.TempDir(), "out")), c.options)
		if bad, ok := errors.AsType[*OptionError](err); !ok || bad.Option != c.option {
			t.Errorf("got %v, want an error about %s", err, c.option)
		}
	}
	says(t, run(t, End{}, disk, Options{}), "is empty")
	says(t, run(t, file, disk, Options{Initiator: initiator.Options{Depth: -1}}), "depth")
}
