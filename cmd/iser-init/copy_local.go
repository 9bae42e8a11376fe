package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/goiser/goiser/internal/cli"
)

const unknownSize = -1

// local is a file, a block device or a stream, read or written from where it stands.
type local struct {
	*os.File
	name   string
	base   int64
	size   int64 // From base; unknownSize for a stream, and for a file that can grow.
	stream bool
	// replacement is set for a destination that takes its name only once it is complete.
	replacement *renameio.PendingFile
}

func openLocalSource(path string) (*local, error) {
	if path == "-" {
		return measure(os.Stdin, "standard input")
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the source: %w", err)
	}
	return measure(file, path)
}

func measure(file *os.File, name string) (*local, error) {
	stat, err := file.Stat()
	if err != nil {
		return nil, err
	}
	l := &local{File: file, name: name, size: stat.Size()}
	switch {
	case stat.IsDir():
		return nil, fmt.Errorf("%s is a folder; name a file or a block device", name)
	case stat.Mode().IsRegular() && l.size > 0, stat.Mode().Type() == fs.ModeDevice:
		if l.base, err = file.Seek(0, io.SeekCurrent); err == nil && l.size == 0 {
			l.size, err = file.Seek(0, io.SeekEnd)
		}
		l.size = max(l.size-l.base, 0)
	default: // Files in /proc claim to be empty.
		l.size, l.stream = unknownSize, true
	}
	return l, err
}

// openLocalDestination leaves what is at path as it is, until something is written to a device or
// a file is committed.
func openLocalDestination(path string) (*local, error) {
	stat, err := os.Stat(path)
	stdout, _ := os.Stdout.Stat()
	switch {
	case path == "-" || err == nil && stat.Mode().IsRegular() && os.SameFile(stat, stdout):
		if term.IsTerminal(unix.Stdout) {
			return nil, cli.Usagef("standard output is a terminal; redirect it, or name a file")
		}
		return &local{File: os.Stdout, name: "standard output", size: unknownSize, stream: true}, nil
	case errors.Is(err, fs.ErrNotExist) || err == nil && stat.Mode().IsRegular():
		return openReplacement(path, stat)
	case err != nil:
		return nil, fmt.Errorf("cannot write the destination: %w", err)
	case stat.IsDir():
		return nil, fmt.Errorf("%s is a folder; name a file in it", path)
	}
	flags := os.O_WRONLY
	if stat.Mode().Type() == fs.ModeDevice {
		flags = os.O_RDWR | os.O_EXCL
	}
	file, err := os.OpenFile(path, flags, 0)
	if errors.Is(err, unix.EBUSY) {
		return nil, fmt.Errorf("%s is mounted or otherwise in use; release it first", path)
	} else if err != nil {
		return nil, fmt.Errorf("cannot write the destination: %w", err)
	}
	return measure(file, path)
}

func openReplacement(name string, old fs.FileInfo) (*local, error) {
	path, err := filepath.EvalSymlinks(name)
	switch _, dangling := os.Readlink(name); {
	case old != nil && err != nil:
		return nil, err
	case old != nil && unix.Access(path, unix.W_OK) != nil:
		return nil, fmt.Errorf("%s is write-protected; remove it, or name another file", name)
	case old == nil && dangling == nil:
		return nil, fmt.Errorf("%s is a link to nothing; name the file itself", name)
	case old == nil:
		path = name
	}
	if dir, _ := filepath.Abs(filepath.Dir(path)); dir == "/dev" {
		return nil, fmt.Errorf("there is no device %s; check the name", name)
	}
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)),
		renameio.WithPermissions(0o666), renameio.WithExistingPermissions())
	if err != nil {
		return nil, fmt.Errorf("cannot create %s: %w; name a file in a folder that you can write to", name, errors.Unwrap(err))
	}
	if old != nil {
		owner := old.Sys().(*syscall.Stat_t)
		_ = file.Chown(int(owner.Uid), int(owner.Gid)) // Only root may give a file away.
	}
	return &local{File: file.File, name: name, size: unknownSize, replacement: file}, nil
}

// flush makes what was written durable, and drops it from the cache so that reading it back
// reaches the medium.
func (l *local) flush(length int64) error {
	if l.stream {
		return nil
	}
	if l.replacement != nil {
		if err := l.Truncate(length); err != nil {
			return l.failed("write", err)
		}
	}
	if err := l.Sync(); err != nil {
		return l.failed("flush", err)
	}
	_ = unix.Fadvise(int(l.Fd()), 0, length, unix.FADV_DONTNEED) // Only advice.
	return nil
}

func (l *local) commit() error {
	if l.replacement == nil {
		return nil
	}
	if err := l.replacement.CloseAtomicallyReplace(); err != nil {
		return l.failed("replace", err)
	}
	// The new name is durable only once its folder is.
	dir, err := os.Open(filepath.Dir(l.Name()))
	if err == nil {
		defer dir.Close()
		err = dir.Sync()
	}
	if err != nil {
		return l.failed("flush the folder of", err)
	}
	return nil
}

func (l *local) close() {
	if l.replacement != nil {
		_ = l.replacement.Cleanup()
	} else if !l.stream {
		_ = l.Close()
	}
}

// failed names the file as the user did, not by its temporary name.
func (l *local) failed(action string, err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return fmt.Errorf("cannot %s %s: %w", action, l.name, err)
}

type localReader struct {
	*local
	sleeper
	grid
	memory []byte
}

func (r *localReader) start(_ context.Context, c *chunk) error {
	from, to := r.place(c.slot, c.position)
	if r.holes && !r.stream && to-from == cellSize {
		if c.length = r.holeAt(c.position); c.length > 0 {
			c.last = c.position+c.length == r.length
			return nil
		}
	}
	var n int
	var err error
	if r.stream {
		n, err = io.ReadFull(r.File, r.memory[from:to])
	} else if n, err = r.ReadAt(r.memory[from:to], r.base+c.position); errors.Is(err, io.EOF) {
		return fmt.Errorf("%s shrank while it was being read; copy it again", r.name)
	}
	c.data, c.length = r.memory[from:from+int64(n)], int64(n)
	c.last = err != nil || c.position+c.length == r.length
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
		return r.failed("read", err)
	}
	return nil
}

// holeAt returns how many bytes from a position on are whole cells without data.
func (r *localReader) holeAt(position int64) int64 {
	const longest = 1 << 30 // So that progress shows.
	data, err := unix.Seek(int(r.Fd()), r.base+position, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		data, err = r.Seek(0, io.SeekEnd)
	}
	if err != nil {
		return 0
	}
	return min(data-r.base-position, r.length-position, longest) / cellSize * cellSize
}

type localWriter struct {
	*local
	sleeper
}

func (w *localWriter) start(_ context.Context, c *chunk) (err error) {
	switch {
	case w.stream:
		_, err = w.Write(c.data)
	case w.size != unknownSize && c.position+c.length > w.size:
		return errTooLong
	default:
		_, err = w.WriteAt(c.data, c.position)
	}
	if err != nil {
		return w.failed("write", err)
	}
	return nil
}
