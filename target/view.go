package target

import (
	"runtime"

	"github.com/goiser/goiser/internal/scsi"
)

// A large read of a memory disk goes to the socket straight from the disk's own memory, called a view, which
// saves one of its two copies. Its range stays locked during the turn's send, so the initiator never sees half
// of a write. What the socket has not taken by then is copied to the command's buffer, so a slow reader holds up
// no writer.

// minView is the smallest read for which a view is faster. A turn uses at most one view, and never for a read
// that has several pieces.
const minView = 64 << 10

// offerView lets a task that is about to start use a view, if it qualifies.
func (s *session) offerView(t *task) {
	if t.bufferSize >= minView && t.bufferSize == t.Length && t.Direction == scsi.DataIn && s.viewTask == nil && s.relocator != nil {
		s.viewTask = t
		t.AllowView()
	}
}

// prefetch brings a view into the processor's cache before it is sent. On an AMD EPYC, the kernel's copy from main
// memory is slower than these loads and a copy from the cache together.
func prefetch(view []byte) {
	const cacheLine = 64
	var sum byte
	for i := 0; i < len(view); i += cacheLine {
		sum += view[i]
	}
	runtime.KeepAlive(sum) // Without a use, the compiler would drop the loads.
}

// endView runs after the turn's send. It copies what is still unsent to the task's buffer, and unlocks the
// range.
func (s *session) endView() {
	t := s.viewTask
	if t == nil || t.stage == running {
		return
	}
	if t.stage == responding && t.View() != nil {
		s.relocator.Relocate(t.View(), t.Data)
	}
	t.EndView()
	s.viewTask = nil
}
