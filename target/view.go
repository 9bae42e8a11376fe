package target

import "github.com/goiser/goiser/internal/scsi"

// A large read of a memory disk goes to the socket straight from the disk, which saves one copy of its
// two. Its range stays locked during the turn's send, so the initiator sees no half of a write. What the
// socket has not taken by then is copied to the command's buffer, so a slow reader holds up no writer.

// minView is the size from which that pays. A turn takes at most one such read, and none that has several pieces.
const minView = 64 << 10

// offerView comes before a task starts.
func (s *session) offerView(t *task) {
	if t.need >= minView && t.need == t.Length && t.Direction == scsi.DataIn && s.viewer == nil && s.relocator != nil {
		s.viewer = t
		t.AllowView()
	}
}

// endView follows the turn's send.
func (s *session) endView() {
	t := s.viewer
	if t == nil || t.stage == running {
		return
	}
	if t.stage == ending && t.View() != nil {
		s.relocator.Relocate(t.View(), t.Data)
	}
	t.EndView()
	s.viewer = nil
}
