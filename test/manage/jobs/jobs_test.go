package jobs

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/test/internal/rig"
)

func TestJobsOnXFS(t *testing.T) {
	t.Parallel()
	dir := rig.NewFilesystem(t, "xfs").Dir
	Run(t, PlainTarget, dir, func() int64 {
		rig.Run(t, "sync", "--file-system", dir)
		var stat unix.Statfs_t
		rig.Check(t, unix.Statfs(dir, &stat))
		return int64(stat.Blocks-stat.Bfree) * int64(stat.Bsize) //nolint:unconvert // It has 32 bits on some processors.
	})
}

func TestAFullFolder(t *testing.T) {
	t.Parallel()
	dir := rig.NewFilesystem(t, "xfs").Dir
	filler := rig.FileIn(t, dir, "filler", 0)
	RunFull(t, PlainTarget, dir, func() {
		file, err := os.OpenFile(filler, os.O_WRONLY, 0)
		rig.Check(t, err)
		defer file.Close()
		for offset, step := int64(0), int64(64*mib); step >= 4096; {
			if unix.Fallocate(int(file.Fd()), 0, offset, step) == nil {
				offset += step
			} else {
				step /= 2
			}
		}
	}, func() { rig.Check(t, os.Truncate(filler, 0)) })
}

func TestAFolderWithoutReflinks(t *testing.T) {
	t.Parallel()
	dir := rig.MemoryDir(t)
	s := Serve(t, PlainTarget, dir)
	s.AddHost(t, "a")
	s.Admin(t, "disk", "create", "plain", "--size", "32M")
	url := s.Export(t, "a", "plain")
	s.Refuses(t, "XFS", "snapshot", "create", "plain@now")
	succeeds(t, write(t, "a", url, golden))
	holds(t, "a", url, golden)
	if files, err := os.ReadDir(dir); err != nil || len(files) != 1 {
		t.Errorf("the folder has %v: %v", files, err)
	}
}
