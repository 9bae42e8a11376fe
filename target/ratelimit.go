package target

import (
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/goiser/goiser/internal/bytesize"
	"github.com/goiser/goiser/target/internal/lun"
	"github.com/goiser/goiser/target/internal/throttle"
)

// Limit bounds the rate of I/O, across all the sessions that it applies to. They share it equally while
// they all want more. Commands beyond it wait, and none fails because of it. Zero is no bound.
type Limit struct {
	// IOPS counts the commands that read, write, verify, copy or unmap blocks. Flushes are free.
	IOPS int64 `json:"iops"`
	// Bandwidth is the bytes a second that those commands carry, in both directions together.
	Bandwidth int64 `json:"bandwidth"`
}

// Check refuses a limit that is negative.
func (l Limit) Check() error {
	switch {
	case l.IOPS < 0:
		return inField(fmt.Errorf("a limit of %d IOPS is negative; give a rate, or 0 for no limit", l.IOPS), "Limit", "IOPS")
	case l.Bandwidth < 0:
		return inField(fmt.Errorf("a bandwidth of %d is negative; give a rate, or 0 for no limit", l.Bandwidth), "Limit", "Bandwidth")
	}
	return nil
}

// Warning returns nothing, unless the limit is so low that the last of a session's full window of commands
// would wait over 10 seconds. Initiators give up on a command after about 30.
func (l Limit) Warning() string {
	var byCount, bySize float64 // In seconds.
	if l.IOPS > 0 {
		byCount = commandWindow / float64(l.IOPS)
	}
	if l.Bandwidth > 0 {
		bySize = commandWindow * lun.MaxTransfer / float64(l.Bandwidth)
	}
	const advice = ", and its initiator may time out; raise the limit, or lower the initiator's queue depth"
	wait := time.Duration(math.Ceil(max(byCount, bySize))) * time.Second
	switch {
	case wait <= maxWindowWait:
		return ""
	case byCount >= bySize:
		return fmt.Sprintf("at %d IOPS, a full window of %d commands would wait %v"+advice, l.IOPS, commandWindow, wait)
	}
	return fmt.Sprintf("at %s a second, a full window of %d commands of %s would wait %v"+advice,
		bytesize.Exact(l.Bandwidth), commandWindow, bytesize.Exact(lun.MaxTransfer), wait)
}

// limitOf returns a limiter's rates, or no limit for nil.
func limitOf(limiter *throttle.Limiter) (l Limit) {
	if limiter != nil {
		l.IOPS, l.Bandwidth = limiter.Rates()
	}
	return l
}

// applyTo sets a limiter's rates, and reports whether they have changed. Sessions that are already limited
// notice new rates by themselves. Those that had no limit notice one only when they next check their access.
func (l Limit) applyTo(limiter *throttle.Limiter) (changed bool) {
	changed = limitOf(limiter) != l
	limiter.Set(l.IOPS, l.Bandwidth)
	return changed
}

// ruleKey names the sessions that share the limit of a rule. It is zero for a rule without one.
type ruleKey struct {
	target, initiator string // Both are folded.
	rule              int    // Its index in the target's Access.
	limit             Limit
}

type ruleLimiter struct {
	throttle.Limiter
	sessions int
}

// ruleLimiters has a limiter for each initiator name that is logged in under a rule with a limit.
type ruleLimiters struct {
	mu    sync.Mutex
	byKey map[ruleKey]*ruleLimiter
}

// move counts a session under the key to instead of from. It returns the limiter for to, or nil for the zero
// key.
func (r *ruleLimiters) move(from, to ruleKey) *throttle.Limiter {
	r.mu.Lock()
	defer r.mu.Unlock()
	var limiter *throttle.Limiter
	if to != (ruleKey{}) {
		if r.byKey[to] == nil {
			r.byKey[to] = &ruleLimiter{}
			to.limit.applyTo(&r.byKey[to].Limiter)
		}
		r.byKey[to].sessions++
		limiter = &r.byKey[to].Limiter
	}
	if left := r.byKey[from]; left != nil {
		left.sessions--
		if left.sessions == 0 {
			delete(r.byKey, from)
		}
	}
	return limiter
}
