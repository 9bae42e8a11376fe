package target

// The target cannot postpone unsolicited data, because other commands follow it on the connection. If its
// task has no buffer yet, the data goes to a spill buffer on the Go heap, and is copied from there later.

// spillOver appends data to a task's spill buffer, unless the server holds too much already. The task keeps that
// buffer until the session is idle, so steady traffic allocates nothing.
func (s *session) spillOver(t *task, data []byte) bool {
	if !s.reserveSpill(t, maxSpill) {
		return false
	}
	t.spill = append(t.spill, data...)
	return true
}

// reserveSpill makes room for all the unsolicited data that a task may get, unless the server's spill buffers
// would then exceed bound.
func (s *session) reserveSpill(t *task, bound int64) bool {
	if size := min(t.OfferedOut, s.params.FirstBurst); size > cap(t.spill) {
		extra := int64(size - cap(t.spill))
		if s.server.spilled.Add(extra) > bound {
			s.server.spilled.Add(-extra)
			return false
		}
		t.spill = make([]byte, 0, size)
	}
	return true
}

// keptSpill returns the total size of spill buffers up to which this LUN's finished tasks keep theirs for reuse.
func (u *unitState) keptSpill() int64 {
	if u.flow.Limited() {
		return maxThrottledSpill
	}
	return keptSpill
}

func (s *session) dropSpill(t *task) {
	s.server.spilled.Add(-int64(cap(t.spill)))
	t.spill = nil
}
