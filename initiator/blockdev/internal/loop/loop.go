// Package loop serves a disk as a FUSE file under a loop device in direct-I/O mode.
package loop

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/initiator/blockdev/internal/block"
)

const (
	controlPath = "/dev/loop-control"

	// busyTimeout bounds the retries when other programs take the free device first.
	busyTimeout = 3 * time.Second
)

// Check says why there can be no loop device here, if so.
func Check() error {
	for _, need := range []struct{ path, module string }{{fusePath, "fuse"}, {controlPath, "loop"}} {
		fd, err := unix.Open(need.path, unix.O_RDWR|unix.O_CLOEXEC, 0)
		if err != nil {
			return fmt.Errorf("open %s: %w (run modprobe %s, or pass the device into the container)", need.path, err, need.module)
		}
		_ = unix.Close(fd)
	}
	return nil
}

// Find returns the path of the device with the given label, or nothing.
func Find(label string) string {
	dirs, _ := filepath.Glob(block.SysDir("loop*"))
	for _, dir := range dirs {
		if path := "/dev/" + filepath.Base(dir); hasLabel(path, label) {
			return path
		}
	}
	return ""
}

func hasLabel(path, label string) bool {
	// The kernel calls the file deleted once it cannot look it up again.
	return strings.TrimSuffix(block.Attribute(block.SysDir(path), "loop/backing_file"), " (deleted)") == "/"+label
}

// Clear makes the device with the given label go as soon as nothing has it open.
func Clear(path, label string) error {
	if err := control(path, label, unix.LOOP_CLR_FD); err != nil && hasLabel(path, label) {
		return fmt.Errorf("clear %s: %w", path, err)
	}
	return nil
}

// control sends one ioctl to the device with the label. It keeps the device open only for that. If the server
// were the device's last user and were killed, its exit would wait for writes that nobody serves.
func control(path, label string, request uint) error {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if !hasLabel(path, label) { // Now that it is open, it cannot become someone else's.
		return fs.ErrNotExist
	}
	return unix.IoctlSetInt(fd, request, 0)
}

// Server serves one loop device.
type Server struct {
	path, label string
	file        server
	done        chan struct{}
	err         error
}

// Serve makes a device for disk, and owns the queue until Close returns.
func Serve(label string, geometry block.Geometry, layout block.QueueLayout, disk *initiator.Queue) (*Server, error) {
	bufferSize := requestSize(layout.BufferSize, geometry.BlockSize, maxPages())
	connection, root, err := mount(bufferSize)
	if err != nil {
		return nil, err
	}
	defer unix.Close(root)
	s := &Server{label: label, done: make(chan struct{})}
	s.file = server{connection: connection, disk: disk, bufferSize: bufferSize, slots: make([]slot, layout.Depth)}
	if geometry.Holes {
		s.file.holeSize = geometry.DiscardSize
	}
	for tag := range layout.Depth {
		s.file.free = append(s.file.free, tag)
	}
	s.file.size.Store(geometry.Size)
	go func() {
		defer close(s.done)
		s.err = s.file.serve()
	}()
	if s.path, err = bind(root, label, geometry); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func bind(root int, label string, geometry block.Geometry) (path string, err error) {
	mode := unix.O_RDWR
	if geometry.ReadOnly {
		mode = unix.O_RDONLY
	}
	file, err := unix.Openat(root, label, mode|unix.O_DIRECT|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", fmt.Errorf("open the FUSE file: %w", err)
	}
	defer unix.Close(file)
	loops, err := unix.Open(controlPath, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", fmt.Errorf("open %s: %w", controlPath, err)
	}
	defer unix.Close(loops)

	config := unix.LoopConfig{Fd: uint32(file), Size: uint32(geometry.BlockSize)}
	config.Info.Flags = unix.LO_FLAGS_DIRECT_IO | unix.LO_FLAGS_PARTSCAN
	err = block.RetryBusy(busyTimeout, func() error {
		number, err := unix.IoctlRetInt(loops, unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return err
		}
		path = "/dev/loop" + strconv.Itoa(number)
		return configure(path, &config)
	})
	if err != nil {
		return "", fmt.Errorf("set up a loop device with blocks of %d bytes (it takes Linux 5.8 or later): %w", geometry.BlockSize, err)
	}
	return path, nil
}

func configure(path string, config *unix.LoopConfig) error {
	if err := block.MakeNode(path, block.SysDir(path), unix.S_IFBLK); err != nil {
		return err
	}
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENXIO) { // Someone else took it, and is already clearing it.
		return unix.EBUSY
	} else if err != nil {
		return err
	}
	defer unix.Close(fd)
	return unix.IoctlLoopConfigure(fd, config)
}

// Path returns the device's path.
func (s *Server) Path() string { return s.path }

// Done is closed when the device has gone, or serving it has failed.
func (s *Server) Done() <-chan struct{} { return s.done }

// Grow enlarges the device.
func (s *Server) Grow(size int64) error {
	if err := s.file.grow(size); err != nil {
		return err
	}
	return control(s.path, s.label, unix.LOOP_SET_CAPACITY)
}

// Failures returns the count of failed requests, and the latest error.
func (s *Server) Failures() *block.Failures { return &s.file.failures }

// Stop is [Clear].
func (s *Server) Stop() error { return Clear(s.path, s.label) }

// Close stops serving, and returns the failure that ended it earlier, if any. All I/O on a device
// that is still there fails from now on.
func (s *Server) Close() error {
	s.file.abandon()
	<-s.done
	_ = unix.Close(s.file.connection)
	return s.err
}
