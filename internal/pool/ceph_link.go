//go:build ceph

package pool

import (
	"errors"
	"strings"
	"sync"

	"github.com/ceph/go-ceph/rados"

	"github.com/goiser/goiser/internal/cephconn"
	"github.com/goiser/goiser/internal/config"
)

// cephLink is a pool's own connection to its cluster. It connects again if the cluster blocklists the connection.
// Each disk that is served has a separate connection.
type cephLink struct {
	config config.Pool

	mu      sync.Mutex
	current *countedConn // Nil until it is needed.
}

// countedConn is a reference-counted connection. The link holds one reference while the connection is its current
// one, and the last release shuts it down.
type countedConn struct {
	*cephconn.Conn
	users int // The link's lock guards this.
}

// use runs a call with the Ceph pool open, and turns its error into an errno.
func (l *cephLink) use(call func(*cephconn.Conn, *rados.IOContext) error) error {
	conn, err := l.acquire()
	if err != nil {
		return hideCause(err)
	}
	defer l.release(conn)
	// The name is looked up each time, so that a pool that has been made anew is found.
	name, namespace, _ := strings.Cut(l.config.Path, "/")
	pool, err := conn.OpenPool(name, namespace)
	if err == nil {
		defer pool.Destroy()
		err = call(conn.Conn, pool)
	}
	if err = cephconn.Errno(err); errors.Is(err, cephconn.ErrBlocklisted) {
		l.retire(conn)
		return errors.New("the cluster has blocklisted the pool's connection; try again, which makes a new one")
	}
	return conn.ExplainDenial(err)
}

func (l *cephLink) acquire() (*countedConn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.current == nil {
		options := l.config.Ceph
		// With this setting, deleting a disk that has clones frees its name at once, and Ceph removes it with the
		// last clone.
		conn, err := cephconn.Dial(options.ConfigFile, options.User, options.Keyring, map[string]string{"rbd_move_parent_to_trash_on_remove": "true"})
		if err != nil {
			return nil, err
		}
		l.current = &countedConn{Conn: conn, users: 1}
	}
	l.current.users++
	return l.current, nil
}

func (l *cephLink) release(conn *countedConn) {
	l.mu.Lock()
	conn.users--
	last := conn.users == 0
	l.mu.Unlock()
	if last {
		conn.Shutdown()
	}
}

// retire makes the next call connect again. It accepts nil.
func (l *cephLink) retire(conn *countedConn) {
	l.mu.Lock()
	current := conn != nil && l.current == conn
	if current {
		l.current = nil
	}
	l.mu.Unlock()
	if current {
		l.release(conn)
	}
}

// close must come after all other calls have returned.
func (l *cephLink) close() { l.retire(l.current) }

// checkAccess reports a missing namespace or a lack of rights when the pool is opened, instead of at its first
// disk.
func (l *cephLink) checkAccess(_ *cephconn.Conn, pool *rados.IOContext) error {
	if _, err := pool.Stat("rbd_directory"); !errors.Is(err, rados.ErrNotFound) {
		return err
	}
	// A namespace has that object from the start, and a pool once it has had an image.
	if strings.Contains(l.config.Path, "/") {
		return errors.New("there is no such namespace: make it with `rbd namespace create`")
	}
	return nil
}

// hideCause keeps a missing keyring or configuration file from being taken for a missing image.
func hideCause(err error) error { return errors.New(err.Error()) }
