package pools

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

func folderAt(dir string) config.Pool { return config.Pool{Kind: config.File, Path: dir} }

func wantFiles(t *testing.T, dir string, want ...string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	rig.Check(t, err)
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Name())
	}
	if !slices.Equal(got, want) {
		t.Errorf("the folder has %q, want %q", got, want)
	}
}

func TestContractOnXFS(t *testing.T) {
	dir := rig.NewFilesystem(t, "xfs").Dir
	for _, direct := range []bool{false, true} {
		Contract(t, config.Pool{Kind: config.File, Path: dir, Direct: direct})
	}
	if space, err := Open(t, folderAt(dir)).Space(); err != nil || !space.Snapshots || space.Allocated <= 0 || space.Free < 512*mib {
		t.Errorf("got %+v, %v", space, err)
	}
	wantFiles(t, dir)
}

func TestAFolderWithoutReflinksNamesTheRemedy(t *testing.T) {
	dir := rig.MemoryDir(t)
	p := Open(t, folderAt(dir))
	space, err := p.Space()
	rig.Check(t, err)
	rig.Check(t, p.Create("a", Size))
	check := func(open backend.Backend) {
		_, err := p.Snapshot(Image("a@s"), open)
		if space.Snapshots || !errors.Is(err, pool.ErrNoSnapshots) || !strings.Contains(err.Error(), "XFS") {
			t.Errorf("got %+v, %v", space, err)
		}
	}
	check(nil)
	served, _ := p.Serve("a")
	check(served)
	wantFiles(t, dir, "a.disk")
}

func TestASnapshotOfALargeDiskHasAllItsParts(t *testing.T) {
	const size = 1<<40 + 512
	p := Open(t, folderAt(rig.NewFilesystem(t, "xfs").Dir))
	rig.Check(t, p.Create("a", size))
	disk, _ := p.Serve("a")
	var written []int64
	for n, offset := range []int64{256*mib - 512, 700 * mib, 1<<39 + 512, size - 1024} {
		written = append(written, offset)
		_, err := disk.WriteAt(rig.Random(uint64(offset), 1024), offset)
		rig.Check(t, err)
		name := fmt.Sprint("a@", n)
		p.Take(name, disk)
		snapshot, _ := p.Serve(name)
		if snapshot.Size() != size {
			t.Errorf("%s has %d bytes", name, snapshot.Size())
		}
		for _, offset := range written {
			got := make([]byte, 1024)
			_, err := snapshot.ReadAt(got, offset)
			rig.Check(t, err)
			rig.Same(t, name, got, rig.Random(uint64(offset), 1024))
		}
	}
}

// cutPower makes XFS drop all that is not durable, and mounts it again.
func cutPower(t *testing.T, dir string) {
	const shutdown, withoutFlushing = 0x8004587d, 2 // FS_IOC_SHUTDOWN and FS_SHUTDOWN_FLAGS_NOLOGFLUSH
	root, err := os.Open(dir)
	rig.Check(t, err)
	rig.Check(t, unix.IoctlSetPointerInt(int(root.Fd()), shutdown, withoutFlushing))
	rig.Check(t, root.Close())
	rig.Check(t, unix.Unmount(dir, 0))
	rig.Run(t, "mount", "-o", "loop", filepath.Join(dir, "../image"), dir)
}

func TestEachChangeSurvivesAPowerCut(t *testing.T) {
	dir := rig.NewFilesystem(t, "xfs").Dir
	p := Open(t, folderAt(dir))
	survives := func(err error, name string, seed uint64, size int64) {
		t.Helper()
		rig.Check(t, err)
		cutPower(t, dir)
		p.Holds(name, seed, size)
	}
	survives(p.Create("a", Size), "a", 0, Size)
	p.Write("a", 1)
	p.Take("a@s", nil)
	survives(nil, "a@s", 1, Size)
	survives(p.Clone("b", Image("a@s"), 2*Size), "b", 1, 2*Size)
	p.Write("a", 2)
	survives(p.Grow("a", 2*Size, nil), "a", 2, 2*Size)
	survives(p.Revert(Image("a@s"), 2*Size), "a", 1, 2*Size)
	survives(p.Delete(Image("a@s")), "b", 1, 2*Size)
	wantFiles(t, dir, "a.disk", "b.disk")
}

func TestWhatAnUnfinishedRevertLeftIsRemoved(t *testing.T) {
	dir := rig.NewFilesystem(t, "xfs").Dir
	p := Open(t, folderAt(dir))
	rig.Check(t, p.Create("a", Size))
	p.Take("a@s", nil)
	rig.FileIn(t, dir, ".a.revert", 1)
	rig.Check(t, p.Revert(Image("a@s"), Size))
	wantFiles(t, dir, "a.disk", "a@s.disk")
	rig.FileIn(t, dir, ".a.revert", 1)
	p.Remove("a@s", "a")
	wantFiles(t, dir)
}

func TestNoLinkLeadsOutOfTheFolder(t *testing.T) {
	dir, outside := t.TempDir(), rig.File(t, 4096, 'x')
	p := Open(t, folderAt(dir))
	rig.Check(t, os.Symlink(outside, dir+"/link.disk"))
	rig.Check(t, os.Symlink(outside, dir+"/link@s.disk"))
	rig.Check(t, os.Symlink(outside+".new", dir+"/dangling.disk"))
	rig.Check(t, unix.Mkfifo(dir+"/pipe.disk", 0o600))
	Fails(t, p.Create("dangling", Size), fs.ErrExist)
	for _, name := range []string{"link", "pipe"} {
		_, openErr := p.Open(Image(name))
		_, snapshotErr := p.Snapshot(Image(name+"@t"), nil)
		for _, err := range []error{openErr, snapshotErr, p.Grow(name, Size, nil), p.Clone("b", Image("link@s"), Size), p.Revert(Image("link@s"), Size)} {
			if err == nil || !strings.Contains(err.Error(), "not a regular file") {
				t.Errorf("%s: %v", name, err)
			}
		}
	}
	_, err := backend.OpenFile(dir+"/link.disk", backend.FileOptions{NoFollow: true})
	Fails(t, err, syscall.ELOOP)
	p.Remove("link@s", "link", "dangling", "pipe")
	wantFiles(t, filepath.Dir(outside), "disk.img")
	if info, err := os.Stat(outside); err != nil || info.Size() != 4096 {
		t.Errorf("the file outside has changed: %v", err)
	}
}

func TestAFileThatWasSwappedIsNotTakenForTheServedOne(t *testing.T) {
	dir := t.TempDir()
	p := Open(t, folderAt(dir))
	rig.Check(t, p.Create("a", Size))
	b, _ := p.Serve("a")
	rig.Check(t, os.Rename(rig.FileIn(t, dir, "other", Size), dir+"/a.disk"))
	_, snapshotErr := p.Snapshot(Image("a@s"), b)
	for _, err := range []error{snapshotErr, p.Grow("a", 2*Size, b)} {
		if err == nil || !strings.Contains(err.Error(), "was replaced") {
			t.Error(err)
		}
	}
}

func TestAFolderThatHasGoneIsNoEmptyPool(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "pool")
	_, openErr := pool.Open(folderAt(dir))
	rig.Check(t, os.Mkdir(dir, 0o700))
	p := Open(t, folderAt(dir))
	rig.Check(t, p.Create("a", Size))
	rig.Check(t, os.Rename(dir, dir+".away"))
	_, existsErr := p.Exists(Image("a"))
	_, spaceErr := p.Space()
	for _, err := range []error{openErr, existsErr, spaceErr, p.Delete(Image("a")), p.Create("b", Size)} {
		if err == nil || errors.Is(err, fs.ErrNotExist) || !strings.Contains(err.Error(), "mount its filesystem") {
			t.Error(err)
		}
	}
	rig.Check(t, os.Rename(dir+".away", dir))
	p.Remove("a")
}

// BenchmarkSnapshot times the part of a snapshot for which I/O is held, which grows with a file's extents.
func BenchmarkSnapshot(b *testing.B) {
	const block = 4096
	for _, extents := range []int64{100, 10_000, 100_000} {
		b.Run(fmt.Sprint(extents, " extents"), func(b *testing.B) {
			p, err := pool.Open(folderAt(rig.NewFilesystem(b, "xfs").Dir))
			rig.Check(b, err)
			rig.Check(b, p.Create("a", 2*extents*block))
			disk, err := p.Open(Image("a"))
			rig.Check(b, err)
			defer disk.Close()
			for n := range extents {
				_, err := disk.WriteAt(make([]byte, block), 2*n*block)
				rig.Check(b, err)
			}
			rig.Check(b, disk.Sync())
			for n := 0; b.Loop(); n++ {
				_, err := p.Snapshot(Image(fmt.Sprint("a@", n)), disk)
				rig.Check(b, err)
			}
		})
	}
}
