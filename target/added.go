package target

import (
	"cmp"
	"context"
	"errors"
	"fmt"
)

// Disks can be added to a running server one at a time, beside those of its configuration. Such a change costs
// the same however many disks there are, and waits for no other disk. Initiators see an added disk only through
// an export.

// ErrNoDisk is the cause of an error about a disk that the server does not have.
var ErrNoDisk = errors.New("there is no such disk")

// addedDisk is a disk from SetDisk. The server's lock guards it.
type addedDisk struct {
	disk *disk
	luns map[string]uint16 // The LUN of each of its exports, by the host's name.
}

// SetDisk adds a disk that no configuration lists, or changes the one of that Name as a reload would.
// Its LUN is ignored. To announce a new size, resize the backend and set the same disk again.
//
// If it returns nil, the disk's former backend may be closed. If ctx ends first the change may be in
// force or not, and both backends must stay open until a later SetDisk or RemoveDisk has returned nil.
// After any other error nothing has changed, and a new backend that it has refused may be closed.
func (s *Server) SetDisk(ctx context.Context, d Disk) error {
	if d.Name == "" {
		return errors.New("a disk that is added to a running server needs a name")
	}
	if err := cmp.Or(d.checkBlockSizes(), d.checkIdentity(), d.Limit.Check()); err != nil {
		return err
	}
	return s.changeDisk(ctx, d.Name, &d)
}

// RemoveDisk removes a disk from SetDisk that has no exports, and flushes it. If it returns nil, the
// backend may be closed. It is no error if there is no such disk.
func (s *Server) RemoveDisk(ctx context.Context, name string) error {
	return s.changeDisk(ctx, name, nil)
}

// changeDisk runs a reload whose catalogs have only this disk. A nil entry removes it.
func (s *Server) changeDisk(ctx context.Context, name string, entry *Disk) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.changeable, func() { cancel(errStopped) })()
	old, release, err := s.claimDisk(ctx, name)
	if err != nil {
		return err
	}
	r := s.newReload(newCatalog(Config{}), newCatalog(Config{}))
	if old != nil {
		r.old.disks[name] = old
	}
	if entry != nil {
		err = r.openAdded(ctx, *entry)
	}
	if err == nil {
		err = r.commitAdded(name)
	}
	if err != nil {
		r.abandon()
	}
	release()
	if err != nil && (r.change.Draining[name] == nil || ctx.Err() != nil) {
		return err
	}
	// After a refusal, this waits until abandon has closed the disk that was opened.
	return errors.Join(err, s.awaitDrains(ctx, name))
}

// claimDisk waits until no other change to an added disk is under way, and returns the disk as it is.
func (s *Server) claimDisk(ctx context.Context, name string) (old *disk, release func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.changingDisks[name] != nil && ctx.Err() == nil {
		earlier := s.changingDisks[name]
		s.mu.Unlock()
		select {
		case <-earlier:
		case <-ctx.Done():
		}
		s.mu.Lock()
	}
	switch {
	case s.changeable.Err() != nil:
		return nil, nil, errStopped
	case ctx.Err() != nil:
		return nil, nil, fmt.Errorf("an earlier change to the disk %q has not ended: %w", name, context.Cause(ctx))
	case s.catalog.Load().disks[name] != nil:
		return nil, nil, fmt.Errorf("the disk %q is one of the configuration's; change that and reload", name)
	}
	if added := s.added[name]; added != nil {
		old = added.disk
	}
	settled := make(chan struct{})
	s.changingDisks[name] = settled
	s.diskChanges.Add(1)
	return old, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.changingDisks, name)
		close(settled)
		s.diskChanges.Done()
	}, nil
}

func (r *reload) openAdded(ctx context.Context, entry Disk) error {
	d, err := r.keepOrOpen(ctx, entry)
	if err != nil {
		return fmt.Errorf("disk %q: %w", entry.Name, err)
	}
	if d != r.old.disks[entry.Name] {
		d.added = true
	}
	r.next.disks[entry.Name], r.entries = d, []configuredDisk{{disk: d, entry: entry}}
	err = r.checkSizes(ctx)
	if placed, ok := errors.AsType[*ConfigError](err); ok {
		return placed.Err // An added disk is not in a Config, so the position would mislead.
	}
	return err
}

func (r *reload) commitAdded(name string) error {
	releases, d := r.holdSuccessors(), r.next.disks[name]
	limitChanged := d != nil && r.entries[0].entry.Limit.applyTo(d.limiter)
	// The drains start under the same lock, so whoever finds the new disk also finds that the old one is draining.
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.publishAdded(name, d, limitChanged); err != nil {
		return err // Only a removal can be refused, and a removal holds no volume that would need releasing.
	}
	r.finishDiskChanges(releases)
	return nil
}

// publishAdded puts an added disk in force for all hosts that have it, or with nil removes it. It needs the
// server's lock.
func (s *Server) publishAdded(name string, d *disk, limitChanged bool) error {
	switch added := s.added[name]; {
	case d == nil && added != nil && len(added.luns) > 0:
		return fmt.Errorf("the disk %q has exports; remove those first", name)
	case d == nil:
		delete(s.added, name)
		s.forgetTraffic(name)
	case added == nil:
		s.added[name] = &addedDisk{disk: d, luns: map[string]uint16{}}
	case added.disk != d || limitChanged:
		added.disk = d
		var initiators []string
		for hostName := range added.luns {
			h := s.hosts[hostName]
			initiators = append(initiators, s.replaceHost(hostName, s.newHost(h.Host, h.exports))...)
		}
		s.recheckSessionsOf(initiators)
	}
	return nil
}

// awaitDrains waits until a disk's former backends have finished what they were given.
func (s *Server) awaitDrains(ctx context.Context, name string) error {
	select {
	case <-s.drains.latest(name):
		return nil
	case <-ctx.Done():
		return fmt.Errorf("the storage of %q has not finished its earlier commands: %w", name, context.Cause(ctx))
	}
}

// findDisk returns a disk of the configuration or an added one, or nil. It needs the server's lock.
func (s *Server) findDisk(name string) *disk {
	if added := s.added[name]; added != nil {
		return added.disk
	}
	return s.catalog.Load().disks[name]
}
