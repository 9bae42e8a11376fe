package target

import "sync"

// drains runs, in the background, whatever must wait for a disk's earlier commands. The drains of one
// name, or of one storage, end in the order in which they began, so the latest stands for all.
type drains struct {
	running sync.WaitGroup

	mu        sync.Mutex
	byName    map[string]chan struct{}
	byStorage map[*storage]chan struct{}
}

// start runs work once the earlier drains of the name and the storage have ended. The storage may be
// nil. The channel is closed after that.
func (d *drains) start(name string, st *storage, work func()) <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	earlier, done := []chan struct{}{d.byName[name], d.byStorage[st]}, make(chan struct{})
	d.byName[name] = done
	if st != nil {
		d.byStorage[st] = done
	}
	d.running.Go(func() {
		for _, other := range earlier {
			if other != nil {
				<-other
			}
		}
		work()
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.byName[name] == done {
			delete(d.byName, name)
		}
		if d.byStorage[st] == done {
			delete(d.byStorage, st)
		}
		close(done)
	})
	return done
}

// latest returns the channel of a name's last drain, or nil if that has ended.
func (d *drains) latest(name string) <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.byName[name]
}
