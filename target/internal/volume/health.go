package volume

import (
	"cmp"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
)

// StallTime is how long a call may be pending before its volume counts as stalled. It is well under
// the 30 seconds after which Linux aborts a command.
const StallTime = 5 * time.Second

const missingReason = "its storage is not open"

// State is how a volume is doing.
type State string

// The states. A volume that is both failed and stalled is failed.
const (
	Ready   State = "ready"
	Stalled State = "stalled"
	Failed  State = "failed"
	Missing State = "missing"
)

// Health is a state and, unless that is Ready, the reason for it.
type Health struct {
	State  State
	Reason string
}

// health finds a stall without reading the clock for each call. Each pending call is counted in the current one
// of two generations. UpdateHealth switches generations whenever the older one has no calls left. So a call that
// is still in the older one has been pending at least since the last switch.
type health struct {
	broken      atomic.Pointer[error]
	lastFailure atomic.Int64 // When a failure was last logged, in Unix time.

	mu          sync.Mutex
	idle        sync.Cond
	generation  Ticket
	pending     [2]int
	since       time.Time     // When the current generation began.
	stalledFor  time.Duration // Zero unless the volume is stalled.
	behindStall bool          // Whether its commands wait behind the stall of another volume.
	checkErr    error         // What the backend's Check last said.

	// Only UpdateHealth uses these.
	logged     Health
	stallBegan time.Time
}

// Ticket is the generation of a pending call.
type Ticket uint8

// Begin counts something as waiting for the storage, until End. It does not block.
func (v *Volume) Begin() Ticket {
	h := &v.health
	h.mu.Lock()
	defer h.mu.Unlock()
	h.pending[h.generation]++
	return h.generation
}

// End takes the ticket that Begin gave.
func (v *Volume) End(t Ticket) {
	h := &v.health
	h.mu.Lock()
	defer h.mu.Unlock()
	h.pending[t]--
	if h.pending == [2]int{} {
		h.stalledFor = 0
		h.idle.Broadcast()
	}
}

func (h *health) awaitIdle() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for h.pending != [2]int{} {
		h.idle.Wait()
	}
}

// Checkable reports whether Check has anything to ask.
func (v *Volume) Checkable() bool { return v.checker != nil }

// Check asks the backend whether its storage is still where it was, and records the answer.
func (v *Volume) Check() {
	if v.checker == nil {
		return
	}
	err := v.Call(v.checker.Check)
	v.health.mu.Lock()
	defer v.health.mu.Unlock()
	v.health.checkErr = err
}

// Stalled reports whether a call of its own has been pending for StallTime, whatever else is wrong.
func (v *Volume) Stalled() bool {
	v.health.mu.Lock()
	defer v.health.mu.Unlock()
	return v.health.stalledFor > 0
}

// Health returns the volume's state. It does not block.
func (v *Volume) Health() Health {
	h := &v.health
	h.mu.Lock()
	checkErr, stalledFor, behindStall := h.checkErr, h.stalledFor, h.behindStall
	h.mu.Unlock()
	switch failure := cmp.Or(v.Broken(), v.LostFlush(), checkErr); {
	case v.backend == nil:
		return Health{Missing, missingReason}
	case failure != nil:
		return Health{Failed, failure.Error()}
	case stalledFor > 0:
		return Health{Stalled, fmt.Sprintf("its storage has not answered for %v", stalledFor.Round(time.Second))}
	case behindStall:
		return Health{Stalled, "its commands wait behind those of other disks on the same storage, which has not answered"}
	}
	return Health{State: Ready}
}

// UpdateHealth looks for a stall, and logs any change of health. One goroutine calls it, at intervals well under
// StallTime. behindStall says that the volume's commands wait for buffers that stalled volumes hold.
func (v *Volume) UpdateHealth(now time.Time, behindStall bool) {
	h := &v.health
	h.mu.Lock()
	if older := h.generation ^ 1; h.pending[older] == 0 {
		h.generation, h.since, h.stalledFor = older, now, 0
	} else if waited := now.Sub(h.since); waited >= StallTime {
		h.stalledFor = waited
	}
	h.behindStall = behindStall
	stalled, since := h.stalledFor > 0 || behindStall, h.since
	h.mu.Unlock()

	switch {
	case stalled && h.stallBegan.IsZero():
		h.stallBegan = since
		v.log.Warn("disk stalled: its commands wait, and other disks carry on; check its storage")
	case !stalled && !h.stallBegan.IsZero():
		v.log.Warn("stall ended", zap.Duration("lasted", now.Sub(h.stallBegan).Round(time.Second)))
		h.stallBegan = time.Time{}
	}
	current := v.Health()
	switch {
	case current.State == Failed && current != h.logged:
		v.log.Error("disk failed", zap.String("reason", current.Reason))
	case current.State != Failed && h.logged.State == Failed:
		v.log.Warn("disk recovered: its storage is back where it was")
	}
	h.logged = current
}
