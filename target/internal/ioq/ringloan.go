package ioq

import (
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/goiser/goiser/internal/uring"
)

const (
	// A borrowed ring keeps its thread for as long as a stall lasts, and the kernel may add loanKernelWorkers
	// more. To bound the threads, a domain may borrow one ring for each processor, and the whole server
	// spareLoans more than that.
	spareLoans        = 32
	loanKernelWorkers = 8
)

// loan is a ring that a goroutine has borrowed for one domain's transfers. The goroutine is locked to
// its thread, and calls no other domain's storage until it has given the ring back.
type loan struct {
	*ring
	domain   *domain
	queue    *Queue // The queue of the latest transfer.
	returned bool   // Whether it has been given back since the last trim.
}

// ringPool has the rings that are not on loan.
type ringPool struct {
	processors int

	mu      sync.Mutex
	spare   []*loan
	lent    int
	retryAt time.Time // Zero unless the last ring could not be made.
}

// borrow returns nil if there is no ring to be had. It does not block.
func (p *ringPool) borrow(d *domain) (borrowed *loan) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch last := len(p.spare) - 1; {
	case p.lent == p.processors+spareLoans || d.loans == p.processors:
		return nil
	case last >= 0:
		borrowed, p.spare = p.spare[last], p.spare[:last]
	case time.Now().Before(p.retryAt):
		return nil
	default:
		r, err := newRing(uring.AnyThread, loanKernelWorkers)
		if err != nil {
			p.retryAt = time.Now().Add(ringRetryTime)
			return nil
		}
		borrowed = &loan{ring: r}
	}
	p.lent++
	d.loans++
	borrowed.domain = d
	runtime.LockOSThread()
	return borrowed
}

// giveBack takes a ring that has no transfers, from the goroutine that borrowed it.
func (p *ringPool) giveBack(borrowed *loan) {
	runtime.UnlockOSThread()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lent--
	borrowed.domain.loans--
	borrowed.domain, borrowed.queue, borrowed.returned = nil, nil, true
	if borrowed.err == nil {
		p.spare = append(p.spare, borrowed)
	} else {
		borrowed.kernel.Close()
	}
}

// drainAndReturn waits for a ring's transfers, and gives it back. It accepts nil.
func (p *ringPool) drainAndReturn(borrowed *loan) {
	if borrowed != nil {
		borrowed.drain()
		p.giveBack(borrowed)
	}
}

// trim closes the spare rings that have not been used since the last call, or all of them.
func (p *ringPool) trim(all bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.spare = slices.DeleteFunc(p.spare, func(spare *loan) bool {
		unused := all || !spare.returned
		if unused {
			spare.kernel.Close()
		}
		spare.returned = false
		return unused
	})
}
