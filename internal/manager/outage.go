package manager

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/storagefile"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend/rbd"
)

const (
	// The manager checks the disks that are down every checkInterval. It waits checkCost longer for each of them, so
	// that a server with thousands still uses little CPU.
	checkInterval = 2 * time.Second
	checkCost     = time.Millisecond
	// A store that passes the check and still does not open is tried again after retryInterval.
	retryInterval = 10 * time.Second
	// quietPeriod is how long a file that another program has open for writing must stay unchanged.
	quietPeriod = time.Minute
)

// outage is a store of the plan that is not open.
type outage struct {
	store    config.Store
	stateDir string

	mu      sync.Mutex
	opening *call // Nil unless one was in progress when the outage was noted.
	cause   error
	// existed says that the file has been seen. If it disappears after that, an administrator is probably working
	// on it, so only a reload may create it.
	existed bool

	// Only watchOutages, and the checks that it starts, use these.
	checking *call
	found    fs.FileInfo // What the last check found at the path.
	tried    time.Time
}

// noteOutages records the stores that the server lacks. One that a retry has left alone keeps its record.
func (c *change) noteOutages() {
	outages := map[string]*outage{}
	for _, wanted := range c.wanted.Stores {
		if c.ready[wanted.Name] != nil {
			continue
		}
		o := c.outages[wanted.Name]
		if o == nil || c.only == nil {
			o = &outage{store: wanted, stateDir: c.wanted.Server.StateDir}
		}
		o.mu.Lock()
		if fault := c.faults[wanted.Name]; fault != nil {
			o.cause, o.existed, o.opening = fault, o.existed || c.seen[wanted.Name], nil
		}
		if s := c.next[wanted.Name]; s != nil {
			o.opening = s.opening
		}
		o.mu.Unlock()
		outages[wanted.Name] = o
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.outages = outages
}

func (m *Manager) currentOutages() map[string]*outage {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.outages
}

// Status returns the server's status, with the cause for each disk that has no storage.
func (m *Manager) Status() target.Status {
	status, outages := m.server.Status(), m.currentOutages()
	for i, disk := range status.Disks {
		if o := outages[disk.Name]; o != nil && disk.Health == target.HealthMissing {
			status.Disks[i].Reason = o.latestCause().Error()
		}
	}
	for i, disk := range status.AddedDisks {
		if disk.Health != target.HealthMissing {
			continue
		}
		if fault := m.inventory.Fault(disk.Name); fault != nil {
			status.AddedDisks[i].Reason = fault.Error()
		}
	}
	return status
}

func (o *outage) latestCause() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.opening != nil && o.opening.ended() && o.opening.err != nil { // It has failed since it was noted.
		return o.opening.err
	}
	return o.cause
}

// watchOutages serves each disk that is down as soon as it has recovered, until Stop.
func (m *Manager) watchOutages() {
	for {
		select {
		case <-m.ctx.Done():
			return
		case <-time.After(checkInterval + time.Duration(len(m.currentOutages()))*checkCost):
		}
		outages := m.currentOutages()
		var checks []*call
		for _, o := range outages {
			if o.isDue() {
				o.checking = m.calls.start(o.store, nil, o.checkStore)
				checks = append(checks, o.checking)
			}
		}
		await(m.ctx, checkInterval, checks)
		right := map[string]bool{}
		for _, check := range checks {
			if check.ended() && check.err == nil {
				right[check.store.Name], outages[check.store.Name].tried = true, time.Now()
			}
		}
		if len(right) > 0 {
			_ = m.reapply(right) // It logs the outcome.
		}
	}
}

func (o *outage) isDue() bool {
	// An image that appears may still be filling, as under `rbd import`, and nothing says when that ends.
	if errors.Is(o.latestCause(), rbd.ErrNoImage) {
		return false
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return (o.opening == nil || o.opening.ended()) && (o.checking == nil || o.checking.ended()) && time.Since(o.tried) >= retryInterval
}

// checkStore checks the store without opening it as a disk, and returns nil if opening it is likely to succeed.
func (o *outage) checkStore() error {
	before := o.found
	found, err := checkStore(o.store, o.stateDir)
	o.found = found
	if !o.store.KeepsName(os.Readlink) {
		err = fmt.Errorf("%q leads through a link now, which makes it another disk; reload to serve that", o.store.Path)
	}
	unsettled := err == nil && found != nil && found.Mode().IsRegular() && isBeingWritten(o.store.Path, before, found)

	o.mu.Lock()
	defer o.mu.Unlock()
	o.existed = o.existed || found != nil
	if err == nil && found == nil && o.existed {
		err = fmt.Errorf("%q has gone; supply it, or reload to have it created", o.store.Path)
	}
	if unsettled {
		err = fmt.Errorf("%q may still be being written; it is served once it stays unchanged, or at a reload", o.store.Path)
	}
	// The first check cannot tell whether a file is changing, so keep the known cause.
	if err != nil && (!unsettled || before != nil) {
		o.cause, o.opening = err, nil
	}
	return err
}

// isBeingWritten reports whether another program, such as cp or a download, may still be writing a file. Served
// now, the disk would be too short, and that program would overwrite what the initiators write.
func isBeingWritten(path string, before, now fs.FileInfo) bool {
	if before == nil || !os.SameFile(before, now) || before.Size() != now.Size() || !before.ModTime().Equal(now.ModTime()) {
		return true
	}
	if time.Since(now.ModTime()).Abs() >= quietPeriod {
		return false
	}
	file, err := storagefile.Open(path, os.O_RDONLY, 0)
	if err != nil {
		return false
	}
	defer file.Close() // That ends the lease.
	// The kernel refuses a read lease while anybody has the file open for writing.
	_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	return errors.Is(err, unix.EAGAIN)
}
