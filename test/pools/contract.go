// Package pools checks what every kind of pool promises. Its own tests run the checks on folders, and
// test/ceph runs them on a cluster.
package pools

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	mib = 1 << 20
	// Size is that of the disks that the checks make.
	Size = 16 * mib
	// patternSize is how much Write puts at the start of a disk.
	patternSize = 64 << 10
)

// Pool is a pool whose helpers end the test when they fail.
type Pool struct {
	pool.Pool
	t *testing.T
}

// Open opens a pool until the test ends.
func Open(t *testing.T, c config.Pool) Pool {
	t.Helper()
	p, err := pool.Open(c)
	rig.Check(t, err)
	t.Cleanup(func() { rig.Check(t, p.Close()) })
	return Pool{p, t}
}

// Image reads DISK or DISK@SNAPSHOT.
func Image(name string) pool.Image {
	disk, snapshot, _ := strings.Cut(name, "@")
	return pool.Image{Disk: disk, Snapshot: snapshot}
}

// Serve opens an image as a server would, until done is called or the test ends.
func (p Pool) Serve(name string) (b backend.Backend, done func()) {
	p.t.Helper()
	b, err := p.Open(Image(name))
	rig.Check(p.t, err)
	leave := func() {}
	if shared, ok := b.(backend.Shared); ok {
		leave, err = shared.Join("test", func(backend.View) {})
		rig.Check(p.t, err)
	}
	done = sync.OnceFunc(func() {
		leave()
		rig.Check(p.t, b.Close())
	})
	p.t.Cleanup(done)
	return b, done
}

func (p Pool) writeTo(b backend.Backend, seed uint64) {
	p.t.Helper()
	_, err := b.WriteAt(rig.Random(seed, patternSize), 0)
	rig.Check(p.t, errors.Join(err, b.Sync()))
}

// Write puts a pattern at the start of a disk that is not open.
func (p Pool) Write(disk string, seed uint64) {
	p.t.Helper()
	b, done := p.Serve(disk)
	defer done()
	p.writeTo(b, seed)
}

// Holds checks an image's size, and that it has a pattern and then zeros. Seed 0 stands for no pattern.
func (p Pool) Holds(name string, seed uint64, size int64) {
	p.t.Helper()
	b, done := p.Serve(name)
	defer done()
	got, want := make([]byte, b.Size()), make([]byte, size)
	if seed != 0 {
		copy(want, rig.Random(seed, patternSize))
	}
	_, err := b.ReadAt(got, 0)
	rig.Check(p.t, err)
	rig.Same(p.t, name, got, want)
}

// Take takes a snapshot, and makes it durable.
func (p Pool) Take(name string, open backend.Backend) {
	p.t.Helper()
	persist, err := p.Snapshot(Image(name), open)
	rig.Check(p.t, err)
	rig.Check(p.t, persist())
}

// Remove deletes images, twice each, and checks that they are gone.
func (p Pool) Remove(names ...string) {
	p.t.Helper()
	for _, name := range names {
		p.wantExists(name, true)
		rig.Check(p.t, p.Delete(Image(name)))
		rig.Check(p.t, p.Delete(Image(name)))
		p.wantExists(name, false)
	}
}

func (p Pool) wantExists(name string, want bool) {
	p.t.Helper()
	if got, err := p.Exists(Image(name)); got != want || err != nil {
		p.t.Fatalf("does %s exist? got %v, %v", name, got, err)
	}
}

// Fails checks the cause of an error.
func Fails(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got %v, want %v", err, want)
	}
}

// Contract runs the checks side by side on a pool that has snapshots. Each removes all that it makes.
func Contract(t *testing.T, c config.Pool) {
	t.Run("contract", func(t *testing.T) {
		for name, check := range map[string]func(Pool){
			"a disk is thin, and only grows":     thinAndGrowing,
			"a snapshot stays as it was":         snapshotsStay,
			"a clone outlives its source":        clonesOutliveSources,
			"a revert brings back size and data": reverts,
			"refusals change nothing":            refusals,
			"the longest names work":             longNames,
			"clones are made at once":            concurrentClones,
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				check(Open(t, c))
			})
		}
	})
}

func thinAndGrowing(p Pool) {
	t := p.t
	rig.Check(t, p.Create("thin", Size))
	p.Holds("thin", 0, Size)
	before, err := p.Allocated(Image("thin"))
	rig.Check(t, err)
	b, done := p.Serve("thin")
	p.writeTo(b, 1)
	if after, err := p.Allocated(Image("thin")); err != nil || before != 0 || after < patternSize || after >= Size {
		t.Errorf("it took %d bytes, and after a write %d: %v", before, after, err)
	}
	for _, size := range []int64{2 * Size, Size} {
		if err := p.Grow("thin", size, b); err != nil || b.Size() != 2*Size {
			t.Errorf("grown to %d, it has %d bytes: %v", size, b.Size(), err)
		}
	}
	done()
	rig.Check(t, p.Grow("thin", 3*Size, nil))
	rig.Check(t, p.Grow("thin", Size, nil))
	p.Holds("thin", 1, 3*Size)
	p.Remove("thin")
}

func snapshotsStay(p Pool) {
	t := p.t
	rig.Check(t, p.Create("live", Size))
	p.Write("live", 1)
	p.Take("live@closed", nil)
	b, done := p.Serve("live")
	p.writeTo(b, 2)
	p.Take("live@open", b)
	p.writeTo(b, 3)
	rig.Check(t, p.Grow("live", 2*Size, b))
	p.Holds("live@closed", 1, Size)
	p.Holds("live@open", 2, Size)

	snapshot, closeSnapshot := p.Serve("live@open")
	_, err := snapshot.WriteAt(make([]byte, 4096), 0)
	Fails(t, err, syscall.EROFS)
	if named, ok := snapshot.(backend.Identifier); ok && named.ID() == b.(backend.Identifier).ID() {
		t.Error("a snapshot has the identity of its disk")
	}
	rig.Check(t, p.Clone("of-open", Image("live@open"), Size))
	closeSnapshot()
	p.Remove("live@closed", "live@open", "of-open") // The disk is still served.
	p.writeTo(b, 4)
	done()
	p.Holds("live", 4, 2*Size)
	p.Remove("live")
}

func clonesOutliveSources(p Pool) {
	t := p.t
	// The second round finds the names free, though the first round's clones remain.
	for seed := uint64(1); seed <= 2; seed++ {
		rig.Check(t, p.Create("source", Size))
		p.Write("source", seed)
		p.Take("source@golden", nil)
		rig.Check(t, p.Clone(fmt.Sprint("clone", seed), Image("source@golden"), int64(seed)*Size))
		p.Remove("source@golden")
		p.Take("source@golden", nil)
		p.Remove("source@golden", "source")
	}
	p.Holds("clone1", 1, Size)
	p.Holds("clone2", 2, 2*Size)
	if shared, err := p.Allocated(Image("clone1")); err != nil || shared < patternSize || shared >= Size {
		t.Errorf("a clone takes %d bytes: %v", shared, err)
	}
	p.Take("clone1@again", nil)
	rig.Check(t, p.Clone("grandchild", Image("clone1@again"), Size))
	p.Write("clone1", 3)
	p.Remove("clone1@again", "clone1", "clone2")
	p.Holds("grandchild", 1, Size)
	p.Remove("grandchild")
}

func reverts(p Pool) {
	t := p.t
	rig.Check(t, p.Create("undo", Size))
	p.Write("undo", 1)
	p.Take("undo@first", nil)
	rig.Check(t, p.Grow("undo", 2*Size, nil))
	p.Write("undo", 2)
	p.Take("undo@second", nil)
	b, done := p.Serve("undo")
	for _, offset := range []int64{Size / 2, Size + Size/2} {
		_, err := b.WriteAt(rig.Random(3, 4096), offset)
		rig.Check(t, err)
	}
	Fails(t, p.Revert(Image("undo@first"), Size), backend.ErrInUse)
	done()
	for range 2 {
		rig.Check(t, p.Revert(Image("undo@first"), 2*Size))
		p.Holds("undo", 1, 2*Size)
	}
	rig.Check(t, p.Revert(Image("undo@second"), 2*Size))
	p.Holds("undo", 2, 2*Size)

	// A clone's snapshot has blocks that only the clone's source holds.
	rig.Check(t, p.Clone("redo", Image("undo@first"), Size))
	p.Take("redo@fresh", nil)
	p.Write("redo", 4)
	rig.Check(t, p.Revert(Image("redo@fresh"), Size))
	p.Holds("redo", 1, Size)
	p.Remove("undo@first", "undo@second", "undo", "redo@fresh", "redo")
}

func refusals(p Pool) {
	t := p.t
	rig.Check(t, p.Create("taken", Size))
	p.Write("taken", 1)
	p.Take("taken@once", nil)
	p.Write("taken", 2)
	snapshot := func(name string) error {
		_, err := p.Snapshot(Image(name), nil)
		return err
	}
	Fails(t, p.Create("taken", 2*Size), fs.ErrExist)
	Fails(t, p.Clone("taken", Image("taken@once"), 2*Size), fs.ErrExist)
	Fails(t, snapshot("taken@once"), fs.ErrExist)

	Fails(t, snapshot("absent@once"), fs.ErrNotExist)
	Fails(t, p.Grow("absent", Size, nil), fs.ErrNotExist)
	Fails(t, p.Clone("orphan", Image("taken@absent"), Size), fs.ErrNotExist)
	Fails(t, p.Revert(Image("taken@absent"), Size), fs.ErrNotExist)
	for _, name := range []string{"absent", "absent@once", "taken@absent", "orphan"} {
		_, err := p.Open(Image(name))
		Fails(t, err, fs.ErrNotExist)
		_, err = p.Allocated(Image(name))
		Fails(t, err, fs.ErrNotExist)
		p.wantExists(name, false)
		rig.Check(t, p.Delete(Image(name)))
	}
	// XFS can have a file of any size that an int64 holds.
	if err := p.Create("huge", math.MaxInt64&^(mib-1)); err != nil {
		Fails(t, err, syscall.EFBIG)
		p.wantExists("huge", false)
	} else {
		p.Remove("huge")
	}
	p.Holds("taken@once", 1, Size)
	p.Remove("taken@once")
	_, done := p.Serve("taken")
	Fails(t, p.Delete(Image("taken")), backend.ErrInUse)
	done()
	p.Holds("taken", 2, Size)
	p.Remove("taken")
}

func longNames(p Pool) {
	disk := strings.Repeat("d", 95) + config.PoolSuffix
	snapshot := disk + "@" + strings.Repeat("s", 100)
	rig.Check(p.t, p.Create(disk, Size))
	p.Write(disk, 1)
	p.Take(snapshot, nil)
	rig.Check(p.t, p.Revert(Image(snapshot), Size))
	p.Holds(snapshot, 1, Size)
	p.Remove(snapshot, disk)
}

func concurrentClones(p Pool) {
	rig.Check(p.t, p.Create("template", Size))
	p.Take("template@ready", nil)
	errs := make([]error, 8)
	each := func(change func(disk string) error) {
		var changes sync.WaitGroup
		for i := range errs {
			changes.Go(func() { errs[i] = change(fmt.Sprint("copy", i)) })
		}
		changes.Wait()
		rig.Check(p.t, errors.Join(errs...))
	}
	each(func(disk string) error { return p.Clone(disk, Image("template@ready"), Size) })
	p.Remove("template@ready", "template")
	each(func(disk string) error { return p.Delete(Image(disk)) })
}
