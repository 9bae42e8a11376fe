package manager

import (
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goiser/goiser/internal/config"
)

// How long a reload waits for a link that has been read before, and for one that has not.
const (
	knownLinkTimeout = time.Second
	newLinkTimeout   = 5 * time.Second
)

// links reads the symbolic links in the disks' paths. If a filesystem does not answer, it returns the last result
// for that path, so that a stalled disk keeps its name and does not delay a reload.
type links struct {
	started atomic.Bool

	mu      sync.Mutex
	known   map[string]link
	stalled map[string]int // How many overdue reads each mount point has.
}

type link struct {
	target string
	err    error
}

func newLinks() *links { return &links{known: map[string]link{}, stalled: map[string]int{}} }

// reader returns the function for one reading of the configuration.
func (l *links) reader() config.Readlink {
	mounts, timeout := readMounts(), newLinkTimeout
	if !l.started.Swap(true) {
		timeout = startTimeout
	}
	return func(path string) (string, error) {
		found := l.read(path, mounts.pointOf(path), timeout)
		return found.target, found.err
	}
}

func (l *links) read(path, mount string, timeout time.Duration) link {
	l.mu.Lock()
	last, known := l.known[path]
	stalled := l.stalled[mount] > 0
	l.mu.Unlock()
	if known {
		timeout = knownLinkTimeout
	} else {
		last = link{err: config.ErrNoAnswer}
	}
	if stalled {
		return last
	}
	answer := make(chan link, 1)
	go func() {
		target, err := os.Readlink(path)
		answer <- link{target, err}
	}()
	select {
	case found := <-answer:
		l.mu.Lock()
		defer l.mu.Unlock()
		l.known[path] = found
		return found
	case <-time.After(timeout):
		l.countStalled(mount, 1)
		go func() {
			<-answer
			l.countStalled(mount, -1)
		}()
		return last
	}
}

func (l *links) countStalled(mount string, change int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stalled[mount] += change
}
