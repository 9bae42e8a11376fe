package initiator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/monotonic"
	"github.com/goiser/goiser/internal/reactor"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/ibv"
)

const (
	defaultMemory = 2 << 20
	maxMemory     = 1 << 30
	// maxChunk is the longest transfer that every iSER target takes.
	maxChunk = 512 << 10
	// zerosSize is the data of each write that stands in for WRITE SAME, and the largest block.
	zerosSize = 64 << 10
	// scratchSize is each path's buffer for the commands that describe the disk.
	scratchSize = 16 << 10
	pageSize    = 4096

	// stragglerTime is how long opening waits for the other paths once one works.
	stragglerTime = 3 * time.Second
)

// OpenQueue logs in to a disk, with the given bytes of buffers: 2 MiB if zero. On an RDMA device each
// session pins them. With several paths it needs one to work, and none to be plainly mistaken; the
// others keep trying. The context bounds only the opening.
func OpenQueue(ctx context.Context, url string, memory int, options Options) (*Queue, error) {
	return openQueue(ctx, url, memory, options, &driver{})
}

// OpenSibling is [OpenQueue] for a queue with the same owner as q, so that one thread drives many
// disks or sessions, and sleeps only when all are idle. Poll, Wait, Arm and Wake on any sibling act
// for all of them, and return the requests of all. Each has its own Memory, and is closed by itself.
// A request that is returned after its queue was closed has lost its buffer, and then has an error.
func (q *Queue) OpenSibling(ctx context.Context, url string, memory int, options Options) (*Queue, error) {
	if q.mapping == nil {
		return nil, ErrClosed
	}
	return openQueue(ctx, url, memory, options, q.driver)
}

func openQueue(ctx context.Context, url string, memory int, options Options, d *driver) (*Queue, error) {
	if err := options.complete(); err != nil {
		return nil, err
	}
	if memory < 0 || memory > maxMemory {
		return nil, fmt.Errorf("%d bytes of buffers are out of range; use at most %d", memory, maxMemory)
	}
	q := &Queue{options: options, clock: monotonic.New(), driver: d, member: reactor.NewMember()}
	q.now, q.outage = q.clock.Now(), q.clock.Now()
	if err := q.addPaths(append([]string{url}, options.Paths...)); err != nil {
		return nil, err
	}
	if err := q.mapMemory(cmp.Or(memory, defaultMemory)); err != nil {
		return nil, err
	}
	if d.loop == nil {
		var err error
		if d.loop, err = reactor.NewLoop(crowd()); err != nil {
			return nil, errors.Join(err, arena.Unmap(q.mapping))
		}
	}
	d.queues++
	d.timed = d.timed || options.Timestamps
	d.loop.Add(q.member, (*queueHandler)(q))
	q.background, q.stop = context.WithCancel(context.Background())
	for _, p := range q.paths {
		q.helpers.Go(func() { p.supervise(q.background) })
	}
	if err := q.awaitPaths(ctx); err != nil {
		_ = q.Close() // The cause is the better error.
		return nil, err
	}
	return q, nil
}

func (q *Queue) addPaths(urls []string) error {
	isid, inherited := q.options.ISID, true
	if isid == [6]byte{} {
		isid, inherited = NewISID(), false
	}
	for rank, text := range urls {
		u, err := q.options.resolve(text)
		if err != nil {
			return err
		}
		if u.LUN == NoLUN {
			return fmt.Errorf("%v names no disk; write %s, with a target from `iser-init discover %v`", u, urlForm, u.portal())
		}
		for range q.options.Sessions {
			p := &path{
				queue: q, rank: rank, lun: scsi.EncodeLUN(uint16(u.LUN)), state: PathConnecting, since: time.Now(),
				dialer: dialer{options: &q.options, url: u, keyring: q.options.newKeyring(text, u), isid: nthISID(isid, len(q.paths)), depth: q.options.Depth},
			}
			if inherited { // An earlier process may have left writes behind.
				p.ghost = &ghost{since: q.now, port: targetPort{name: iscsi.FoldName(u.Target)}}
			}
			q.paths = append(q.paths, p)
		}
	}
	return nil
}

// mapMemory lays the queue's own buffers out after the caller's, so that one registration covers all.
func (q *Queue) mapMemory(size int) (err error) {
	pages := func(n int) int { return (n + pageSize - 1) &^ (pageSize - 1) }
	listsSize := maxSlots(q.options.Depth) * scsi.UnmapListLength
	if q.mapping, err = arena.Map(pages(size)+zerosSize+len(q.paths)*(scratchSize+pages(listsSize)), arena.AnyNode); err != nil {
		return err
	}
	rest := q.mapping
	next := func(n int) []byte {
		part := rest[:n:n]
		rest = rest[pages(n):]
		return part
	}
	q.memory, q.zeros = next(size), next(zerosSize)
	for _, p := range q.paths {
		p.buffers, p.lists, p.scratch = q.mapping, next(listsSize), make(chan []byte, 1)
		p.scratch <- next(scratchSize)
	}
	return nil
}

// maxSlots counts the login's slot too.
func maxSlots(depth int) int { return depth + iscsi.SpareSlots + 1 }

func (q *Queue) awaitPaths(ctx context.Context) error {
	var failure error
	var firstWorked time.Duration
	err := q.runUntil(ctx, func() bool {
		if failure = q.openingFailure(); q.disk != nil {
			firstWorked = cmp.Or(firstWorked, q.now)
		}
		return failure != nil || q.disk != nil && (q.allTried() || q.now-firstWorked > stragglerTime)
	})
	q.opened = true
	for _, p := range q.paths {
		if err == nil && failure == nil && p.err != nil {
			p.logFailure()
		}
	}
	return cmp.Or(err, failure)
}

func (q *Queue) allTried() bool {
	return !slices.ContainsFunc(q.paths, func(p *path) bool { return !p.tried })
}

// openingFailure returns the reason to give up, once there is one.
func (q *Queue) openingFailure() error {
	for _, p := range q.paths {
		if isMistake(p.err) {
			return p.failure()
		}
	}
	if q.disk != nil || !q.allTried() {
		return nil
	}
	// A path that answers may yet become active.
	if i := slices.IndexFunc(q.paths, func(p *path) bool { return p.session != nil && p.err == nil }); i >= 0 {
		if q.now-q.outage < q.options.LoginTimeout {
			return nil
		}
		return fmt.Errorf("%v: %w with the path %s and no other active; see the target's log", q.paths[i].url, ErrTimeout, q.paths[i].state)
	}
	return q.lastFailure()
}

// isMistake reports whether a path fails for a reason that waiting will not cure.
func isMistake(err error) bool {
	const initiatorFault = iscsi.LoginInitiatorError >> 8
	if login, ok := errors.AsType[*LoginError](err); ok {
		return login.Status>>8 == initiatorFault
	}
	return slices.ContainsFunc([]error{ErrAuthentication, ErrNoLUN, ErrIdentityChanged, ibv.ErrNotBuilt, verbs.ErrLockedMemory},
		func(mistake error) bool { return errors.Is(err, mistake) })
}
