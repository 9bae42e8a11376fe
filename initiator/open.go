package initiator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/monotonic"
	"github.com/goiser/goiser/internal/reactor"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/ibv"
)

// otherPathsTimeout is how long opening waits for the other paths once one works.
const otherPathsTimeout = 3 * time.Second

// OpenQueue logs in to a disk, and maps memory bytes of buffers for its requests, or 2 MiB if that is zero. On
// an RDMA device each session pins them. With several paths it succeeds if one works, and the others keep
// trying. It fails if any path has a fault that waiting will not cure, such as a wrong secret or another disk.
// The context bounds only the opening.
func OpenQueue(ctx context.Context, url string, memory int, options Options) (*Queue, error) {
	return openQueue(ctx, url, memory, options, &driver{})
}

func openQueue(ctx context.Context, url string, memory int, options Options, d *driver) (*Queue, error) {
	if err := options.complete(); err != nil {
		return nil, err
	}
	if memory < 0 || memory > maxMemory {
		return nil, fmt.Errorf("%d bytes of buffers are out of range; use at most %d", memory, maxMemory)
	}
	q := newQueue(options, d)
	o, shared := &q.owner, &q.shared
	if err := o.paths.add(append([]string{url}, options.Paths...)); err != nil {
		return nil, err
	}
	shared.registrar.pathCount = len(o.paths.all)
	if err := q.memory.mapFor(cmp.Or(memory, defaultMemory), options.Depth, o.paths.all); err != nil {
		return nil, err
	}
	if d.loop == nil {
		var err error
		if d.loop, err = reactor.NewLoop(cpuBudget()); err != nil {
			return nil, errors.Join(err, q.memory.unmap())
		}
	}
	d.queues++
	d.timed = d.timed || options.Timestamps
	d.loop.Add(o.member, o)
	shared.background, shared.stop = context.WithCancel(context.Background())
	for _, p := range o.paths.all {
		shared.goroutines.Go(func() { p.supervise(shared.background) })
	}
	if err := o.paths.awaitOpening(ctx); err != nil {
		_ = q.Close() // The reason for closing is the more useful error.
		return nil, err
	}
	return q, nil
}

// newQueue links the parts of a queue, which has no paths and no memory yet.
func newQueue(options Options, d *driver) *Queue {
	q := new(Queue)
	o, shared, member := &q.owner, &q.shared, reactor.NewMember()
	shared.options, shared.wake = options, d.wake
	shared.mailbox.member = member
	shared.registrar.mailbox = &shared.mailbox

	*o = owner{options: &shared.options, shared: shared, driver: d, member: member, clock: monotonic.New()}
	o.now = o.clock.Now()
	o.io = ioQueue{owner: o, memory: &q.memory}
	o.paths = pathSet{owner: o, outageStart: o.now}
	o.fencer = fencer{owner: o}
	o.takeover = takeover{owner: o}
	return q
}

// add makes [Options.Sessions] paths for each URL.
func (ps *pathSet) add(urls []string) error {
	options := ps.owner.options
	isid, reused := options.ISID, true
	if isid == [6]byte{} {
		isid, reused = NewISID(), false
	}
	for rank, text := range urls {
		u, err := options.resolve(text)
		if err != nil {
			return err
		}
		if u.LUN == NoLUN {
			return fmt.Errorf("%v names no disk; write %s, with a target from `iser-init discover %v`", u, urlForm, u.portal())
		}
		for range options.Sessions {
			p := &path{
				shared: ps.owner.shared, rank: rank, lun: scsi.EncodeLUN(uint16(u.LUN)), state: PathConnecting, since: time.Now(),
				dialer: dialer{options: options, url: u, keyring: options.newKeyring(text, u), isid: nthISID(isid, len(ps.all)), depth: options.Depth},
			}
			if reused { // An earlier process with this ISID may have died with writes in flight.
				p.unfenced = &unfencedSession{since: ps.owner.now, port: targetPort{name: iscsi.FoldName(u.Target)}}
			}
			ps.all = append(ps.all, p)
		}
	}
	return nil
}

// awaitOpening serves the sessions until the disk is open, or it is clear that it will not open.
func (ps *pathSet) awaitOpening(ctx context.Context) error {
	o := ps.owner
	var failure error
	var firstWorked time.Duration
	err := o.driver.runUntil(ctx, func() bool {
		failure = ps.openingFailure()
		if ps.disk != nil {
			firstWorked = cmp.Or(firstWorked, o.now)
		}
		return failure != nil || ps.disk != nil && (ps.allTried() || o.now-firstWorked > otherPathsTimeout)
	})
	o.opened = true
	if err != nil || failure != nil {
		return cmp.Or(err, failure)
	}
	for _, p := range ps.all {
		if p.err != nil {
			p.logFailure()
		}
	}
	return nil
}

// openingFailure returns the reason to give up opening, once there is one.
func (ps *pathSet) openingFailure() error {
	for _, p := range ps.all {
		if isPermanent(p.err) {
			return p.failure()
		}
	}
	if ps.disk != nil || !ps.allTried() {
		return nil
	}
	// A path that is logged in may yet become active.
	if i := slices.IndexFunc(ps.all, func(p *path) bool { return p.session != nil && p.err == nil }); i >= 0 {
		if ps.owner.now-ps.outageStart < ps.owner.options.LoginTimeout {
			return nil
		}
		return fmt.Errorf("%v: %w with the path %s and no other active; see the target's log", ps.all[i].url, ErrTimeout, ps.all[i].state)
	}
	return ps.firstFailure()
}

// isPermanent reports whether a path fails for a reason that waiting will not cure.
func isPermanent(err error) bool {
	const initiatorFault = iscsi.LoginInitiatorError >> 8
	if login, ok := errors.AsType[*LoginError](err); ok {
		return login.Status>>8 == initiatorFault
	}
	return slices.ContainsFunc([]error{ErrAuthentication, ErrNoLUN, ErrIdentityChanged, ibv.ErrNotBuilt, verbs.ErrLockedMemory},
		func(permanent error) bool { return errors.Is(err, permanent) })
}
