//go:build ceph

package rbd

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/ceph/go-ceph/rados"
	librbd "github.com/ceph/go-ceph/rbd"

	"github.com/goiser/goiser/internal/cephconn"
	"github.com/goiser/goiser/target/backend"
)

// openTimeout bounds opening, joining and closing. I/O has no timeout, because a write that was given up on
// could still land after a newer one.
const openTimeout = 15 * time.Second

var errNoAnswer = fmt.Errorf("the cluster did not answer within %v: check `ceph status`", openTimeout)

const nonBlocking = "rbd_non_blocking_aio"

// imageSettings are those that the backend's promises rest on.
var imageSettings = map[string]string{
	"rbd_cache":                        "false", // so that every write is durable, and a takeover loses none
	"rbd_persistent_cache_mode":        "disabled",
	"rbd_skip_partial_discard":         "false", // or a small discard keeps the old data
	"rbd_discard_on_zeroed_write_same": "false",
	"rbd_blocklist_on_break_lock":      "true",
	nonBlocking:                        "true", // or a stalled cluster would hold up a connection
}

// session is one connection to the cluster, with the image open. It is what Ceph
// gives the lock to, and what it blocklists.
type session struct {
	conn    *cephconn.Conn
	pool    *rados.IOContext
	image   *librbd.Image
	aio     *aio
	id      string // of the image, among all clusters
	cluster string
	header  string // the image's header object
	client  uint64
	users   sync.WaitGroup

	// An I/O context remembers the version of only the last object that it touched.
	stateMu   sync.Mutex
	statePool *rados.IOContext
}

func dial(at location) (*session, error) {
	conn, err := cephconn.Dial(at.ConfigFile, at.User, at.Keyring, imageSettings)
	if err != nil {
		return nil, err
	}
	s := &session{conn: conn, client: conn.GetInstanceID()}
	if err := s.openImage(at); err != nil {
		s.close()
		return nil, conn.ExplainDenial(err)
	}
	return s, nil
}

func (s *session) openImage(at location) (err error) {
	for _, pool := range []**rados.IOContext{&s.pool, &s.statePool} {
		*pool, err = s.conn.OpenPool(at.pool, at.namespace)
		if err != nil {
			return translate(err)
		}
	}
	openImage := librbd.OpenImage
	if at.ReadOnly {
		openImage = librbd.OpenImageReadOnly
	}
	if s.image, err = openImage(s.pool, at.image, at.snapshot); errors.Is(err, librbd.ErrNotFound) {
		return fmt.Errorf("%w: make it with `rbd create`, and reload", ErrNoImage)
	} else if err != nil {
		return translate(err)
	}
	if err := s.checkImage(at.ReadOnly); err != nil {
		return err
	}
	cluster, clusterErr := s.conn.GetFSID()
	id, err := s.image.GetId()
	s.cluster = cluster
	s.id, s.header = "rbd:"+cluster+"/"+strconv.FormatInt(s.pool.GetPoolID(), 10)+"/"+id, "rbd_header."+id
	if at.snapshot != "" && err == nil { // A snapshot is another disk than its image.
		var number uint64
		number, err = s.image.GetSnapID(at.snapshot)
		s.id += "@" + strconv.FormatUint(number, 10)
	}
	return translate(cmp.Or(clusterErr, err))
}

func (s *session) checkImage(readOnly bool) error {
	features, err := s.image.GetFeatures()
	if err != nil {
		return translate(err)
	}
	if features&librbd.FeatureExclusiveLock == 0 && !readOnly {
		return errors.New("it lacks the feature exclusive-lock: add that with `rbd feature enable`")
	}
	for name, needed := range imageSettings {
		value, err := s.image.GetMetadata("conf_" + name)
		if err != nil {
			value, err = librbd.GetPoolMetadata(s.pool, "conf_"+name)
		}
		if err == nil && value != needed && (!readOnly || name == nonBlocking) {
			return fmt.Errorf("it or its pool sets %s to %q, which is not safe here: remove that with `rbd config`", name, value)
		}
	}
	return nil
}

// close gives up the lock, if the session has it. A failure to do so leaves the
// lock to be broken, and loses no data, since nothing is cached.
func (s *session) close() {
	s.users.Wait()
	s.aio.close()
	if s.image != nil {
		_ = s.image.Close()
	}
	for _, pool := range []*rados.IOContext{s.pool, s.statePool} {
		if pool != nil {
			pool.Destroy()
		}
	}
	s.conn.Shutdown()
}

// translate turns an error of go-ceph into an errno, or for a blocklisted
// session into backend.ErrStandby.
func translate(err error) error {
	if err = cephconn.Errno(err); errors.Is(err, cephconn.ErrBlocklisted) {
		return backend.ErrStandby
	}
	return err
}

func fromCode(negative int) error { return translate(syscall.Errno(-negative)) }

// withTimeout waits up to openTimeout for a call that cannot be interrupted. If the call succeeds after that,
// undo is called.
func withTimeout(call func() error, undo func()) error {
	result, abandoned := make(chan error), make(chan struct{})
	go func() {
		err := call()
		select {
		case result <- err:
		case <-abandoned:
			if err == nil {
				undo()
			}
		}
	}()
	select {
	case err := <-result:
		return err
	case <-time.After(openTimeout):
		close(abandoned)
		return errNoAnswer
	}
}
