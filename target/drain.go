package target

import "sync"

// drains runs, in the background, the work that must wait for a disk's earlier commands, such as closing it. The
// drains of one name, or of one backend, run in the order in which they were started, so waiting for the latest
// waits for all.
type drains struct {
	running sync.WaitGroup

	mu   sync.Mutex
	last map[any]chan struct{} // By diskName or by backend, until it ends.
}

// diskName keeps a name apart from a backend whose type is a string.
type diskName string

// start runs work once the earlier drains of the name and of the storage's backend have ended. The
// storage may be nil. The channel is closed after that.
func (d *drains) start(name string, st *storage, work func()) <-chan struct{} {
	keys := []any{diskName(name)}
	if st != nil && identifiable(st.backend) {
		keys = append(keys, st.backend)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	var earlier []chan struct{}
	done := make(chan struct{})
	for _, key := range keys {
		if other := d.last[key]; other != nil {
			earlier = append(earlier, other)
		}
		d.last[key] = done
	}
	d.running.Go(func() {
		for _, other := range earlier {
			<-other
		}
		work()
		d.mu.Lock()
		defer d.mu.Unlock()
		for _, key := range keys {
			if d.last[key] == done {
				delete(d.last, key)
			}
		}
		close(done)
	})
	return done
}

// latest returns a channel that is closed once all drains of a name that have begun have ended.
func (d *drains) latest(name string) <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	done := d.last[diskName(name)]
	if done == nil {
		done = make(chan struct{})
		close(done)
	}
	return done
}

// pending reports whether a name has a drain that has not ended.
func (d *drains) pending(name string) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.last[diskName(name)] != nil
}
