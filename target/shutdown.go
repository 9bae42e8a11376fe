package target

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/goiser/goiser/internal/arena"
)

// Shutdown stops listening, asks every initiator to log out, and lets commands in flight finish.
// When that is over, or ctx is done, it calls Close.
func (s *Server) Shutdown(ctx context.Context) error {
	s.stopChanges()
	s.changing <- struct{}{}
	s.stopListening()
	<-s.changing
	s.wakeAll()
	defer context.AfterFunc(ctx, func() { s.cancel(errStopped) })()
	for _, c := range s.registered() {
		<-c.gone
	}
	return s.Close()
}

// Close ends every connection at once, waits until the backends have let go of their commands, and
// flushes the disks. The caller may then close the backends.
func (s *Server) Close() error {
	s.cancel(errStopped)
	s.changing <- struct{}{}
	defer func() { <-s.changing }()
	if s.closed {
		return nil
	}
	s.closed = true
	s.stopListening()
	err := s.closeDisks()
	s.running.Wait()
	s.reactors.Wait()
	s.storage.scheduler.Close()
	if s.stateDir != nil {
		err = errors.Join(err, s.stateDir.Close())
	}
	return errors.Join(err, s.acceptor.Close(), arena.Unmap(s.buffers.Memory()))
}

// closeDisks closes all at once, so that one that has stalled keeps no other from being flushed.
func (s *Server) closeDisks() error {
	for _, c := range s.registered() {
		<-c.gone // After this no session can join a disk.
	}
	s.diskChanges.Wait() // No change can begin now, and registered took mu, so any that was beginning has been counted.
	disks := slices.AppendSeq(s.addedDisks(), maps.Values(s.catalog.Load().disks))
	errs := make([]error, len(disks))
	for i, d := range disks {
		s.drains.start(d.config.Name, d.storage, func() { errs[i] = s.closeDisk(d) })
	}
	s.drains.running.Wait()
	return errors.Join(errs...)
}

func (s *Server) stopListening() {
	s.stopping.Store(true)
	for _, l := range s.catalog.Load().listeners() {
		l.close()
	}
}
