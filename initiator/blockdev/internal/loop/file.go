package loop

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// The operations that a loop device causes, from linux/fuse.h. go-fuse supplies their messages, but
// its server would park a goroutine for each request in flight.
const (
	opLookup      = 1
	opForget      = 2
	opGetAttr     = 3
	opOpen        = 14
	opRead        = 15
	opWrite       = 16
	opStatFS      = 17
	opRelease     = 18
	opFsync       = 20
	opInit        = 26
	opInterrupt   = 36
	opBatchForget = 42
	opFallocate   = 43
)

const (
	fusePath = "/dev/fuse"

	protocolMajor, protocolMinor = 7, 28

	fileNode = fuse.FUSE_ROOT_ID + 1
)

// mount makes a FUSE filesystem that appears in no directory, so that nothing of it can be left
// behind. It returns the connection and the root.
func mount(maxRead int) (connection, root int, err error) {
	connection, err = unix.Open(fusePath, unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, 0, fmt.Errorf("open %s: %w", fusePath, err)
	}
	if root, err = mountConnection(connection, maxRead); err != nil {
		_ = unix.Close(connection)
		return 0, 0, fmt.Errorf("mount a FUSE filesystem: %w", err)
	}
	return connection, root, nil
}

func mountConnection(connection, maxRead int) (root int, err error) {
	fs, err := unix.Fsopen("fuse", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fs)
	err = cmp.Or(
		unix.FsconfigSetString(fs, "fd", strconv.Itoa(connection)),
		unix.FsconfigSetString(fs, "rootmode", strconv.FormatInt(unix.S_IFDIR, 8)),
		unix.FsconfigSetString(fs, "user_id", strconv.Itoa(os.Geteuid())),
		unix.FsconfigSetString(fs, "group_id", strconv.Itoa(os.Getegid())),
		unix.FsconfigSetString(fs, "max_read", strconv.Itoa(maxRead)),
		unix.FsconfigCreate(fs))
	if err != nil {
		return 0, err
	}
	return unix.Fsmount(fs, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOEXEC|unix.MOUNT_ATTR_NOSUID)
}

// describe answers a request that is about the file and not its contents. A lookup of any name finds that
// file.
func (s *server) describe(in *fuse.InHeader) {
	switch in.Opcode {
	case opInit:
		s.reply(in.Unique, 0, bytesOf(&fuse.InitOut{
			Major: protocolMajor, Minor: protocolMinor,
			Flags:         fuse.CAP_ASYNC_READ | fuse.CAP_ASYNC_DIO | fuse.CAP_BIG_WRITES | fuse.CAP_MAX_PAGES,
			MaxBackground: uint16(2 * len(s.slots)), CongestionThreshold: uint16(2 * len(s.slots)),
			MaxWrite: uint32(s.bufferSize), MaxPages: usualMaxPages,
		}))
	case opLookup:
		s.reply(in.Unique, 0, bytesOf(&fuse.EntryOut{NodeId: fileNode, Attr: s.attributes(fileNode)}))
	case opGetAttr:
		s.reply(in.Unique, 0, bytesOf(&fuse.AttrOut{Attr: s.attributes(in.NodeId)}))
	case opOpen:
		// Without NOFLUSH, a process that is killed with the file open would wait for its own answer.
		s.reply(in.Unique, 0, bytesOf(&fuse.OpenOut{OpenFlags: fuse.FOPEN_DIRECT_IO | fuse.FOPEN_NOFLUSH}))
	case opStatFS:
		// The loop driver uses this block size as its discard granularity, and disables discards if statfs fails.
		if s.holeSize == 0 {
			s.reply(in.Unique, unix.ENOSYS, nil)
		} else {
			s.reply(in.Unique, 0, bytesOf(&fuse.StatfsOut{Bsize: uint32(s.holeSize), NameLen: unix.NAME_MAX}))
		}
	case opRelease:
		s.reply(in.Unique, 0, nil)
		s.ended.Store(true)
	case opForget, opBatchForget, opInterrupt: // These take no answer.
	default:
		s.reply(in.Unique, unix.ENOSYS, nil)
	}
}

func (s *server) attributes(node uint64) fuse.Attr {
	if node != fileNode {
		return fuse.Attr{Ino: node, Mode: unix.S_IFDIR | 0o700, Nlink: 2}
	}
	return fuse.Attr{Ino: node, Mode: unix.S_IFREG | 0o600, Nlink: 1, Size: uint64(s.size.Load())}
}

// grow tells the kernel that the file is longer. The kernel ignores new attributes while a write is in flight,
// but it always extends the file for a byte that the server stores past the end. That byte goes only to the
// page cache, which direct I/O does not read.
func (s *server) grow(size int64) error {
	s.size.Store(size)
	store := bytesOf(&fuse.NotifyStoreOut{Nodeid: fileNode, Offset: uint64(size - 1), Size: 1})
	header := fuse.OutHeader{Length: uint32(outHeaderSize + len(store) + 1), Status: -fuse.NOTIFY_STORE_CACHE}
	if _, err := unix.Writev(s.connection, [][]byte{bytesOf(&header), store, {0}}); err != nil {
		return fmt.Errorf("lengthen the FUSE file: %w", err)
	}
	return nil
}

func bytesOf[T any](message *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(message)), unsafe.Sizeof(*message))
}
