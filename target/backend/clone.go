package backend

import "golang.org/x/sys/unix"

// CloneAt makes length bytes at off share the blocks that another file, or another range of this
// one, has at sourceOff. Holes stay holes. That takes a filesystem with reflinks, such as XFS or
// Btrfs, that has both files, and ranges of whole allocation units. After any error a part of the
// range may have been cloned, and the caller copies the bytes instead.
func (f *File) CloneAt(source *File, sourceOff, off, length int64) error {
	// To the kernel, a length of zero means the rest of the source.
	if err := f.checkChange(off, length); err != nil || length == 0 {
		return err
	}
	request := unix.FileCloneRange{Src_fd: int64(source.fd), Src_offset: uint64(sourceOff), Src_length: uint64(length), Dest_offset: uint64(off)}
	return f.call("clone", func(fd int) error { return unix.IoctlFileCloneRange(fd, &request) })
}
