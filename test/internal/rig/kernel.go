package rig

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/test/internal/guest"
)

// This file has storage that stalls inside the kernel, where a call keeps its thread and ignores
// signals. All of it needs root, and is backed by memory.

// MemoryDir returns a new folder on tmpfs, or the test's usual one where there is no /dev/shm.
func MemoryDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("/dev/shm", "goiser-test-") //nolint:usetesting // TempDir cannot choose its filesystem.
	if err != nil {
		return t.TempDir()
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}

// FileIn returns the path of a new sparse file in a folder.
func FileIn(t testing.TB, dir, name string, size int64) string {
	t.Helper()
	path := filepath.Join(dir, name)
	Check(t, os.WriteFile(path, nil, 0o600))
	Check(t, os.Truncate(path, size))
	return path
}

// Filesystem is a mounted filesystem of its own.
type Filesystem struct {
	Dir string
	t   testing.TB
}

// NewFilesystem makes and mounts a filesystem of 1 GiB, such as "xfs" or "ext4".
func NewFilesystem(t testing.TB, kind string) *Filesystem {
	t.Helper()
	guest.NeedRoot(t)
	dir := MemoryDir(t)
	f, image := &Filesystem{Dir: filepath.Join(dir, "mnt"), t: t}, FileIn(t, dir, "image", 1<<30)
	Check(t, os.Mkdir(f.Dir, 0o700))
	Run(t, "mkfs."+kind, "-q", image)
	Run(t, "mount", "-o", "loop", image, f.Dir)
	t.Cleanup(func() { Check(t, unix.Unmount(f.Dir, unix.MNT_DETACH)) })
	return f
}

// The requests of fsfreeze, from linux/fs.h.
const (
	freezeRequest = 0xc0045877
	thawRequest   = 0xc0045878
)

// Freeze makes every write to the filesystem wait until thaw is called, or the test ends.
func (f *Filesystem) Freeze() (thaw func()) {
	f.t.Helper()
	dir, err := os.Open(f.Dir)
	Check(f.t, err)
	Check(f.t, unix.IoctlSetInt(int(dir.Fd()), freezeRequest, 0))
	thaw = sync.OnceFunc(func() {
		defer dir.Close()
		Check(f.t, unix.IoctlSetInt(int(dir.Fd()), thawRequest, 0))
	})
	f.t.Cleanup(thaw)
	return thaw
}

// FileServer serves one file over FUSE, from a process of its own. Only other processes should open
// the file: one that has it open cannot start a program while the server is stopped.
type FileServer struct {
	// Path is the file that is served, and Behind the one that has its bytes, if any does.
	Path, Behind string
	process      *Process
}

// NewFileServer serves a file that keeps what is written to it.
func NewFileServer(t testing.TB, size int64) *FileServer {
	t.Helper()
	behind := FileIn(t, MemoryDir(t), "behind", size)
	s := serveFile(t, "file,discard=unmap,filename="+behind) // Or it would claim to punch holes, and keep the data.
	s.Behind = behind
	return s
}

func serveFile(t testing.TB, blockdev string) *FileServer {
	t.Helper()
	guest.NeedRoot(t)
	s := &FileServer{Path: FileIn(t, MemoryDir(t), "served", 0)}
	t.Cleanup(func() { _ = unix.Unmount(s.Path, unix.MNT_DETACH) }) // It fails if the server never started.
	s.process = Start(t, Command(t, "qemu-storage-daemon",
		"--blockdev", blockdev+",node-name=n", "--export", "fuse,id=e,node-name=n,writable=on,mountpoint="+s.Path))
	Eventually(t, "the FUSE server has mounted its file", func() bool {
		info, err := os.Stat(s.Path)
		return err == nil && info.Size() > 0
	})
	return s
}

// Stop makes every call on the file wait, even stat and open, until resume is called or the test ends.
func (s *FileServer) Stop() (resume func()) {
	Freeze(s.process.t, s.process.PID())
	resume = sync.OnceFunc(func() { s.process.Signal(syscall.SIGCONT) })
	s.process.t.Cleanup(resume)
	return resume
}

// NewSlowDevice returns a block device of 16 GiB that takes 200 ms for each request and keeps
// nothing, and the server behind it.
func NewSlowDevice(t testing.TB) (device string, behind *FileServer) {
	t.Helper()
	behind = serveFile(t, fmt.Sprintf("null-co,size=%d,latency-ns=200000000,read-zeroes=on", int64(16)<<30))
	device = strings.TrimSpace(Run(t, "losetup", "--find", "--show", "--direct-io=on", behind.Path))
	t.Cleanup(func() { Run(t, "losetup", "--detach", device) })
	return device, behind
}
