package ioq

import (
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/goiser/goiser/internal/uring"
)

const (
	// A loan keeps a thread for as long as a stall lasts, and the kernel may add loanKernelWorkers to it.
	// So a domain has at most one for each processor, and the server spareLoans more than that.
	spareLoans        = 32
	loanKernelWorkers = 8
)

// loan is a ring that a goroutine has borrowed for one domain's transfers. The goroutine is locked to
// its thread, and calls no other domain's storage until it has given the ring back.
type loan struct {
	*ring
	domain   *domain
	queue    *Queue // That of the latest transfer.
	returned bool   // Whether it has been given back since the last trim.
}

// lender has the rings that are not on loan.
type lender struct {
	processors int

	mu      sync.Mutex
	spare   []*loan
	lent    int
	retryAt time.Time // Zero unless the last ring could not be made.
}

// borrow returns nil if there is no ring to be had. It does not block.
func (l *lender) borrow(d *domain) (borrowed *loan) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch last := len(l.spare) - 1; {
	case l.lent == l.processors+spareLoans || d.loans == l.processors:
		return nil
	case last >= 0:
		borrowed, l.spare = l.spare[last], l.spare[:last]
	case time.Now().Before(l.retryAt):
		return nil
	default:
		r, err := newRing(uring.AnyThread, loanKernelWorkers)
		if err != nil {
			l.retryAt = time.Now().Add(ringRetryTime)
			return nil
		}
		borrowed = &loan{ring: r}
	}
	l.lent++
	d.loans++
	borrowed.domain = d
	runtime.LockOSThread()
	return borrowed
}

// giveBack takes a ring that has no transfers, from the goroutine that borrowed it.
func (l *lender) giveBack(borrowed *loan) {
	runtime.UnlockOSThread()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lent--
	borrowed.domain.loans--
	borrowed.domain, borrowed.queue, borrowed.returned = nil, nil, true
	if borrowed.err == nil {
		l.spare = append(l.spare, borrowed)
	} else {
		borrowed.kernel.Close()
	}
}

// settle waits for a ring's transfers, and gives it back. It accepts nil.
func (l *lender) settle(borrowed *loan) {
	if borrowed != nil {
		borrowed.drain()
		l.giveBack(borrowed)
	}
}

// trim closes the spare rings that have not been used since the last call, or all of them.
func (l *lender) trim(all bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.spare = slices.DeleteFunc(l.spare, func(spare *loan) bool {
		unused := all || !spare.returned
		if unused {
			spare.kernel.Close()
		}
		spare.returned = false
		return unused
	})
}
