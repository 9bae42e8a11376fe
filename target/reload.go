package target

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target/internal/throttle"
	"github.com/goiser/goiser/target/internal/volume"
)

// ErrLUNInUse is the cause of a reload's failure under [Config.GuardLUNs].
var ErrLUNInUse = errors.New("a host that is logged in would get another disk behind its LUN")

// Change is what [Server.Apply] has done, and what it has left running.
type Change struct {
	// Lines has a line for each difference from the last configuration.
	Lines []string
	// Swaps has a line for each LUN behind which a logged-in host gets another disk. There are none
	// under [Config.GuardLUNs].
	Swaps []string
	// Ended has a line for each initiator whose sessions with a target end, because no rule admits it
	// any longer with the secret that it logged in with.
	Ended []string
	// Draining has a channel, by [Disk.Name], for each disk whose storage may still be busy with what
	// came before the change. Once that is closed, the disk's former backend may be closed, unless
	// the configuration still has it. After an error, these are the disks that Apply had begun to open.
	Draining map[string]<-chan struct{}
}

// Reload is [Server.Apply], followed by a wait for the disks that it changes or removes. When it
// returns, the caller may close the backends that the server's configuration does not have.
func (s *Server) Reload(config Config) (changes []string, err error) {
	change, err := s.Apply(context.Background(), config)
	for _, drained := range change.Draining {
		<-drained
	}
	return change.Lines, err
}

// Apply puts all of a new configuration in force, or none of it.
//
// A disk carries on with its reservations, at the size that its backend has now. Sessions that are
// no longer allowed end, and the others carry on. Apply waits for an earlier Apply, and for the
// backends that it opens, until ctx ends. Other storage delays it by two seconds at most.
func (s *Server) Apply(ctx context.Context, config Config) (Change, error) {
	return s.withReloadLock(ctx, config, func(ctx context.Context, r *reload) error {
		err := r.prepare(ctx)
		if err == nil {
			err = r.commit()
		}
		if err != nil {
			r.abandon()
		}
		return err
	})
}

// withReloadLock checks a configuration, waits until no other reload is under way, and calls work.
func (s *Server) withReloadLock(ctx context.Context, config Config, work func(context.Context, *reload) error) (Change, error) {
	if err := config.Check(); err != nil {
		return Change{}, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.changeable, func() { cancel(errStopped) })()
	select {
	case s.changing <- struct{}{}:
		defer func() { <-s.changing }()
	case <-ctx.Done():
		return Change{}, fmt.Errorf("an earlier reload has not ended: %w", context.Cause(ctx))
	}
	r := s.newReload(s.catalog.Load(), newCatalog(config))
	err := work(ctx, r)
	return r.change, err
}

// reload is one change from the old catalog to the next. Initiators see nothing of it before commit.
type reload struct {
	*Server
	old, next *catalog
	sizes     map[*disk]int64   // The new size of each disk whose storage was already open and has been resized.
	fresh     map[*storage]bool // Whether this reload has opened it.
	entries   []configuredDisk
	change    Change
}

func (s *Server) newReload(old, next *catalog) *reload {
	return &reload{
		Server: s, old: old, next: next,
		sizes: map[*disk]int64{}, fresh: map[*storage]bool{}, change: Change{Draining: map[string]<-chan struct{}{}},
	}
}

// configuredDisk is a disk of the next catalog, and where the configuration first has it.
type configuredDisk struct {
	*disk
	entry         Disk
	target, index int
}

func (p configuredDisk) configError(err error) error {
	return inField(fmt.Errorf("disk %q: %w", p.entry.Name, err), "Targets", p.target, "Disks", p.index)
}

// checkSettings refuses a change to what only a start can set.
func (r *reload) checkSettings() error {
	switch was, config := r.old.config, r.next.config; {
	case r.stopping.Load():
		return errStopped
	case config.StateDir != was.StateDir:
		return inField(errors.New("a reload cannot change the state directory; restart the server"), "StateDir")
	case config.HugePages != was.HugePages:
		return inField(errors.New("a reload cannot turn huge pages on or off; restart the server"), "HugePages")
	case config.polling() != r.polling:
		return inField(errors.New("a reload cannot change the way of polling; restart the server"), "Polling")
	}
	return nil
}

func (r *reload) prepare(ctx context.Context) error {
	if err := r.checkSettings(); err != nil {
		return err
	}
	if r.next.config.GuardLUNs && len(r.old.targets) > 0 { // Refuse early, before a disk is opened. publish checks again.
		outline, _ := r.outline()
		if err := r.searchSwaps(r.old, outline).refusal(); err != nil {
			return err
		}
	}
	if err := r.openTargets(ctx); err != nil {
		return err
	}
	if err := r.checkSizes(ctx); err != nil {
		return err
	}
	return r.openPortals(r.next, r.old)
}

// openTargets fills in the targets and disks of the next catalog.
func (r *reload) openTargets(ctx context.Context) (err error) {
	for i, config := range r.next.config.Targets {
		disks := map[uint16]*disk{}
		for j, entry := range config.Disks {
			entry = entry.withDefaults(config.Name)
			if r.next.disks[entry.Name] == nil {
				placed := configuredDisk{entry: entry, target: i, index: j}
				if placed.disk, err = r.keepOrOpen(ctx, entry); err != nil {
					return placed.configError(err)
				}
				r.next.disks[entry.Name], r.entries = placed.disk, append(r.entries, placed)
			}
			disks[entry.LUN] = r.next.disks[entry.Name]
		}
		t, name := newServedTarget(config, disks), iscsi.FoldName(config.Name)
		r.next.addTarget(t)
		if r.old.byName[name] == nil && !iscsi.IsStandardName(name) {
			r.log.Warn("some initiators may refuse this target's name; the standard form is iqn.2026-01.com.example:disk", zap.String("target", t.Name))
		}
	}
	return nil
}

func (r *reload) keepOrOpen(ctx context.Context, entry Disk) (*disk, error) {
	old := r.old.disks[entry.Name]
	if old != nil && old.matches(entry) {
		return old, nil
	}
	var d *disk
	var fresh bool
	var err error
	opened := make(chan struct{})
	go func() {
		defer close(opened)
		d, fresh, err = r.openOrDegrade(entry, old)
	}()
	if old != nil && same(old.config.Backend, entry.Backend) {
		<-opened // This makes no call into storage, and needs the old disk to stay open meanwhile.
	} else {
		select {
		case <-opened:
		case <-ctx.Done():
			r.drain(entry.Name, nil, func() {
				<-opened
				_ = r.closeDisk(d) // It was never served, so it has nothing to lose.
			})
			return nil, fmt.Errorf("its storage did not answer: %w", context.Cause(ctx))
		}
	}
	if err != nil {
		return nil, err
	}
	if fresh {
		r.fresh[d.storage] = true
	}
	d.limiter = new(throttle.Limiter)
	if old != nil {
		d.limiter = old.limiter
	}
	return d, nil
}

// abandon closes the disks that prepare has opened.
func (r *reload) abandon() {
	for name, d := range r.next.disks {
		if r.old.disks[name] != d {
			r.drain(name, d.storage, func() { _ = r.closeDisk(d) }) // It was never served.
		}
	}
}

// publish puts the next catalog in force, unless that would swap a guarded LUN. No host can log in
// between the last search and the change.
func (r *reload) publish(search *swapSearch) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	search.examine(r.sessions, r.lostLUNs)
	if err := cmp.Or(search.refusal(), r.checkExports(r.old, r.next)); err != nil {
		return err
	}
	r.lostLUNs = search.lost
	for _, d := range r.entries {
		d.entry.Limit.applyTo(d.limiter)
	}
	r.catalog.Store(r.next)
	return nil
}

func (r *reload) commit() error {
	releases := r.holdSuccessors()
	search := r.searchSwaps(r.old, r.next)
	if err := r.publish(search); err != nil {
		for _, release := range releases {
			release()
		}
		closeListeners(r.next, r.old)
		return errors.Join(err, r.reopen(r.old))
	}
	r.change.Lines = describeChanges(r.old, r.next, r.sizes)
	search.report(&r.change)
	r.wakeAll()
	for d, sessions := range search.protected {
		r.drain(d.config.Name, d.storage, func() { r.finishWrites(d, sessions) })
	}
	if !slices.Equal(r.old.config.CPUs, r.next.config.CPUs) {
		r.reactors.Place(r.next.config.CPUs)
	}
	for _, l := range r.next.listeners() {
		r.startAccepting(l)
	}
	closeListeners(r.old, r.next)
	r.finishDiskChanges(releases)
	return nil
}

// finishDiskChanges runs once the next disks are in force. It gives them their sizes, closes the disks that they
// replace, and then releases the held volumes.
func (r *reload) finishDiskChanges(releases map[string]func()) {
	for d, size := range r.sizes {
		shrinks := size < d.Size()
		d.Resize(size)
		if shrinks {
			r.drain(d.config.Name, d.storage, d.storage.queue.Volume().Fence)
		}
	}
	for name, d := range r.old.disks {
		if successor := r.next.disks[name]; successor != d {
			r.drain(name, d.storage, func() { r.retire(d, successor) })
		}
	}
	for name, release := range releases {
		r.drains.start(name, nil, release)
	}
}

// holdSuccessors holds each new volume whose disk has had another backend, until that has drained.
// Two backends may lead to the same bytes, where an old write must not land on top of a new one.
func (r *reload) holdSuccessors() (releases map[string]func()) {
	releases = map[string]func(){}
	for name, d := range r.next.disks {
		if r.fresh[d.storage] && (r.old.disks[name] != nil || r.drains.pending(name)) {
			releases[name] = holdUnused(d.storage.queue.Volume())
		}
	}
	return releases
}

// holdUnused holds a volume that has had no operation yet, which takes no time and cannot fail.
func holdUnused(v *volume.Volume) (release func()) {
	release, _ = v.Hold(context.Background())
	return release
}

// retire closes a disk that has been served. If it goes on read-only, it is flushed as well, since
// initiators need not flush a disk that they cannot write to.
func (s *Server) retire(d, successor *disk) {
	d.Close()
	var err error
	if successor != nil && successor.config.ReadOnly && !d.config.ReadOnly {
		err = d.storage.queue.Flush()
	}
	if err := errors.Join(s.storage.release(d.storage), err); err != nil {
		s.log.Error("a dropped disk did not close cleanly", zap.String("disk", d.config.Name), zap.Error(err))
	}
}

func (r *reload) drain(name string, st *storage, work func()) {
	r.change.Draining[name] = r.drains.start(name, st, work)
}

// finishWrites waits for the writes of sessions that may no longer write to a disk. It then flushes the
// disk, since an initiator does not flush one that is write protected.
func (s *Server) finishWrites(d *disk, sessions []*session) {
	var checks []accessCheck
	for _, session := range sessions {
		checks = append(checks, session.recheckAccess())
	}
	_ = awaitAccess(context.Background(), checks) // Only its context can fail it.
	d.storage.queue.Volume().Fence()
	if err := d.storage.queue.Flush(); err != nil {
		s.log.Error("a disk could not be flushed when it became read-only to a host", zap.String("disk", d.config.Name), zap.Error(err))
	}
}
