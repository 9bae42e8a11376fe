package reactor

import (
	"runtime"
	"time"
)

// maxBlock bounds a sleep that has no deadline.
const maxBlock = time.Hour

// Pace follows each round of a driver that has nothing else to wait for. After an Idle round it may
// sleep, until a member has a reason for a turn.
func (l *Loop) Pace(outcome Outcome) {
	switch {
	case outcome != Idle:
		l.arming = false
		l.pacer.worked(l.now, outcome == Worked)
		if outcome == Served && l.pacer.crowded() {
			runtime.Gosched() // The goroutine that the member waits for has no other processor.
		}
	case !l.arming && l.pacer.polls(l.now):
	case l.ready.Len() > 0:
		l.arming = true
	default:
		l.sleep()
	}
}

// Suspend says that the driver will not call Pace for a while, so that other loops may poll.
func (l *Loop) Suspend() { l.pacer.leave() }

func (l *Loop) sleep() {
	if !l.prepareToSleep() {
		return
	}
	defer l.poller.asleep.Store(false)
	deadline, limit := l.deadlines.next(), maxBlock
	if !deadline.IsZero() {
		limit = deadline.Sub(l.now)
	}
	if l.companion != nil {
		if interest, exists := l.companion.Interest(); exists {
			l.poller.block(interest, limit)
			return
		}
	}
	if l.pacer.keepsThread() {
		if l.pacer.crowded() {
			runtime.Gosched() // Goroutines that are ready would otherwise wait until Go takes the processor back.
		}
		l.pacer.lively = l.poller.block(Interest{FD: -1}, min(limit, keepThreadTime))
		return
	}
	l.pacer.leave()
	l.poller.park(deadline)
}

// prepareToSleep reports whether no member has been woken. From then on, Wake shows in the epoll set.
func (l *Loop) prepareToSleep() bool {
	l.arming, l.nextLook = false, time.Time{}
	l.restSince(l.now)
	l.poller.asleep.Store(true)
	return !l.woken.Load()
}

// Export takes a round for a driver that sleeps by its own means. If idle, the driver may sleep until
// fd is readable or the deadline passes, which the zero one never does. The descriptor is always the same.
func (l *Loop) Export() (fd int, deadline time.Time, idle bool) {
	l.arming, l.nextLook = true, time.Time{}
	idle = l.Round() == Idle && l.ready.Len() == 0 && l.prepareToSleep()
	l.arming = false
	return l.poller.set, l.deadlines.next(), idle
}
