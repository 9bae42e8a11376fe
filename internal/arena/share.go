package arena

import (
	"slices"

	"github.com/goiser/goiser/internal/fifo"
)

// Buffers that a stalled disk holds do not come back, so each loan must pass three bounds:
//
//   - The accounts of one disk hold at most half of the common part.
//   - Those of one failure domain hold at most three quarters of it.
//   - Whatever has become of the common part, each domain can borrow MaxBuffer from the reserve.
//
// So it takes one more stalled domain for each MaxBuffer of the reserve before any other has to wait.

// Owner says whose data an account's buffers hold. Accounts with equal numbers share a bound.
type Owner struct{ Disk, Domain uint64 }

// diskShare tracks the bytes that the accounts of one disk hold, or are waiting for in their domain's queue. The
// arena's lock guards it.
type diskShare struct {
	owner    Owner
	domain   *domainShare
	accounts int
	room     int // How many more bytes the disk may borrow.
	waiting  fifo.Queue[*Account]
}

// domainShare is the same for the disks of one failure domain.
type domainShare struct {
	disks             int
	room, reserveRoom int
	waiting           fifo.Queue[*Account] // The accounts that are within their disks' bounds.
	listed            bool                 // Whether it is among the arena's waiting domains.
}

func (a *Arena) join(owner Owner) *diskShare {
	disk := a.disks[owner.Disk]
	if disk == nil {
		domain := a.domains[owner.Domain]
		if domain == nil {
			domain = &domainShare{room: max(a.Common()/4*3, MaxBuffer), reserveRoom: MaxBuffer}
			a.domains[owner.Domain] = domain
		}
		domain.disks++
		disk = &diskShare{owner: owner, domain: domain, room: max(a.Common()/2, MaxBuffer)}
		a.disks[owner.Disk] = disk
	}
	disk.accounts++
	return disk
}

func (a *Arena) leave(disk *diskShare) {
	disk.accounts--
	if disk.accounts > 0 {
		return
	}
	delete(a.disks, disk.owner.Disk)
	disk.domain.disks--
	if disk.domain.disks == 0 {
		delete(a.domains, disk.owner.Domain)
	}
}

// take returns the first page of a buffer for a domain, or none. Once a part has failed to satisfy a request, it
// lends nothing until the next pass over the waiting domains, so that small loans do not overtake a large one.
func (a *Arena) take(domain *domainShare, order int) int32 {
	if first := a.common.takeWithin(&domain.room, order); first != none {
		return first
	}
	return a.reserve.takeWithin(&domain.reserveRoom, order)
}

// give takes back a buffer that a disk has borrowed.
func (a *Arena) give(disk *diskShare, first int32, order int) {
	from := a.credit(disk, first, order)
	from.give(first, order)
	a.retry = a.retry || from.exhausted
}

// credit stops counting a buffer against a disk and its domain, and returns the part that it is from.
func (a *Arena) credit(disk *diskShare, first int32, order int) *part {
	disk.room += sizeOf(order)
	if first >= a.reserve.start {
		disk.domain.reserveRoom += sizeOf(order)
		return &a.reserve
	}
	disk.domain.room += sizeOf(order)
	return &a.common
}

// serve hands buffers to waiting accounts after a change to one disk's share. It visits other domains only if
// memory has been returned to a part that they wait for, so stalled disks add little work to a busy one.
func (a *Arena) serve(disk *diskShare) {
	for disk.waiting.Len() > 0 && disk.room >= sizeOf(disk.waiting.Front().wanted) {
		account := disk.waiting.Pop()
		disk.room -= sizeOf(account.wanted)
		account.admitted = true
		disk.domain.waiting.Push(account)
	}
	if a.retry {
		a.retry, a.common.exhausted, a.reserve.exhausted = false, false, false
		a.serveAll()
	}
	if domain := disk.domain; domain.waiting.Len() > 0 {
		a.serveDomain(domain)
		if domain.waiting.Len() > 0 && !domain.listed {
			domain.listed, a.waiting = true, append(a.waiting, domain)
		}
	}
	a.short.Store(a.queued > 0)
}

// serveAll serves every waiting domain. If the first one gets a buffer, it moves to the back, so that the domains
// take turns.
func (a *Arena) serveAll() {
	if len(a.waiting) > 0 && a.serveDomain(a.waiting[0]) {
		first := a.waiting[0]
		a.waiting = append(slices.Delete(a.waiting, 0, 1), first)
	}
	a.waiting = slices.DeleteFunc(a.waiting, func(domain *domainShare) bool {
		a.serveDomain(domain)
		domain.listed = domain.waiting.Len() > 0
		return !domain.listed
	})
}

func (a *Arena) serveDomain(domain *domainShare) (served bool) {
	for domain.waiting.Len() > 0 {
		account := domain.waiting.Front()
		account.granted = a.take(domain, account.wanted)
		if account.granted == none {
			break
		}
		domain.waiting.Pop()
		a.queued--
		account.wake()
		served = true
	}
	return served
}
