package backend

import "io"

// Null is a Backend that reads as zeros and forgets what is written to it. It
// serves to measure everything but storage.
type Null struct{ size int64 }

// NewNull returns a Null of size bytes.
func NewNull(size int64) *Null { return &Null{size} }

// ReadAt implements Backend.
func (n *Null) ReadAt(p []byte, off int64) (int, error) {
	if !n.TryReadAt(p, off) {
		return 0, io.EOF
	}
	return len(p), nil
}

// WriteAt implements Backend.
func (n *Null) WriteAt(p []byte, off int64) (int, error) {
	if !n.TryWriteAt(p, off) {
		return 0, outside(off, int64(len(p)), n.size)
	}
	return len(p), nil
}

// TryReadAt implements TryReader.
func (n *Null) TryReadAt(p []byte, off int64) bool {
	clear(p)
	return within(off, int64(len(p)), n.size)
}

// TryWriteAt implements TryWriter.
func (n *Null) TryWriteAt(p []byte, off int64) bool { return within(off, int64(len(p)), n.size) }

// Size implements Backend.
func (n *Null) Size() int64 { return n.size }

// Sync implements Backend.
func (*Null) Sync() error { return nil }

// Close implements Backend.
func (*Null) Close() error { return nil }
