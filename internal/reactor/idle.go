package reactor

import (
	"runtime"
	"time"
)

// maxBlock bounds a sleep that has no deadline.
const maxBlock = time.Hour

// Pace decides how to wait after a round. Call it after each Round, unless the driver has something else to wait
// for. After an Idle round it may sleep until a member needs a turn.
func (l *Loop) Pace(outcome Outcome) {
	switch {
	case outcome != Idle:
		l.arming = false
		l.pacer.worked(l.now, outcome == Worked)
		if outcome == Served && l.pacer.allProcessorsBusy() {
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
		if l.pacer.allProcessorsBusy() {
			runtime.Gosched() // Goroutines that are ready would otherwise wait until Go takes the processor back.
		}
		l.pacer.expectsWork = l.poller.block(Interest{FD: -1}, min(limit, keepThreadTime))
		return
	}
	l.pacer.leave()
	l.poller.park(deadline)
}

// prepareToSleep returns false if a member has been woken. After the call, Wake makes the epoll set readable.
func (l *Loop) prepareToSleep() bool {
	l.arming, l.nextEpoll = false, time.Time{}
	l.restSince(l.now)
	l.poller.asleep.Store(true)
	return !l.woken.Load()
}

// Export runs one round for a driver that does its own waiting. If idle is true, the driver may sleep until fd is
// readable or the deadline passes. A zero deadline means none. fd is the same in every call.
func (l *Loop) Export() (fd int, deadline time.Time, idle bool) {
	l.arming, l.nextEpoll = true, time.Time{}
	idle = l.Round() == Idle && l.ready.Len() == 0 && l.prepareToSleep()
	l.arming = false
	return l.poller.set, l.deadlines.next(), idle
}
