//go:build ceph

package rbd

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/ceph/go-ceph/rados"
	librbd "github.com/ceph/go-ceph/rbd"

	"github.com/goiser/goiser/target/backend"
)

// patience bounds opening, joining and closing. I/O has no bound: a write that
// was given up on could still land, after a newer one.
const patience = 15 * time.Second

var errNoAnswer = fmt.Errorf("the cluster did not answer within %v: check `ceph status`", patience)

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
	conn    *rados.Conn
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
	user := cmp.Or(strings.TrimPrefix(at.User, "client."), "admin")
	conn, err := rados.NewConnWithUser(user)
	if err != nil {
		return nil, translate(err)
	}
	s := &session{conn: conn}
	if err = s.configure(at.Options); err == nil {
		err = s.connect(user)
	}
	if err == nil {
		err = s.openImage(at)
	}
	if errors.Is(err, syscall.EPERM) {
		err = fmt.Errorf("client.%s may not use it: give that user the capabilities `profile rbd`", user)
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *session) configure(options Options) error {
	file := cmp.Or(options.ConfigFile, os.Getenv("CEPH_CONF"), "/etc/ceph/ceph.conf")
	for _, path := range []string{file, options.Keyring} {
		if _, err := os.ReadFile(path); path != "" && err != nil {
			return fmt.Errorf("%w: name the cluster's configuration file and keyring", err)
		}
	}
	if err := s.conn.ReadConfigFile(file); err != nil {
		return fmt.Errorf("%q is not a Ceph configuration file: copy one from the cluster", file)
	}
	err := errors.Join(
		s.conn.SetConfigOption("client_mount_timeout", "10"),
		s.conn.SetConfigOption("log_to_stderr", "false"),
		s.conn.SetConfigOption("err_to_stderr", "false"),
	)
	if options.Keyring != "" {
		err = cmp.Or(err, s.conn.SetConfigOption("keyring", options.Keyring))
	}
	for name, value := range imageSettings {
		err = cmp.Or(err, s.conn.SetConfigOption(name, value))
	}
	return err
}

func (s *session) connect(user string) error {
	err := translate(s.conn.Connect())
	monitors, _ := s.conn.GetConfigOption("mon_host")
	switch {
	case err == nil:
		s.client = s.conn.GetInstanceID()
		return nil
	case errors.Is(err, syscall.EACCES), errors.Is(err, syscall.EPERM):
		return fmt.Errorf("the cluster refused the key of client.%s: check the user and the keyring", user)
	case errors.Is(err, syscall.ETIMEDOUT):
		return fmt.Errorf("no monitor answered at %q: check that the cluster is up and can be reached", monitors)
	}
	return fmt.Errorf("cannot connect as client.%s (%w): check mon_host, and that the keyring has that user's key", user, err)
}

func (s *session) openImage(at location) (err error) {
	for _, pool := range []**rados.IOContext{&s.pool, &s.statePool} {
		if *pool, err = s.conn.OpenIOContext(at.pool); errors.Is(err, rados.ErrNotFound) {
			return errors.New("there is no such pool: see `ceph osd pool ls`")
		} else if err != nil {
			return translate(err)
		}
		(*pool).SetNamespace(at.namespace)
		if err := (*pool).SetPoolFullTry(); err != nil { // a full pool then fails writes, and does not stall them
			return translate(err)
		}
	}
	openImage := librbd.OpenImage
	if at.ReadOnly {
		openImage = librbd.OpenImageReadOnly
	}
	if s.image, err = openImage(s.pool, at.image, librbd.NoSnapshot); errors.Is(err, librbd.ErrNotFound) {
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

type cephError interface {
	error
	ErrorCode() int
}

// translate turns an error of go-ceph into an errno, or for a blocklisted
// session into backend.ErrStandby.
func translate(err error) error {
	coded, ok := errors.AsType[cephError](err)
	if !ok {
		return err
	}
	return fromCode(coded.ErrorCode())
}

func fromCode(negative int) error {
	if errno := syscall.Errno(-negative); errno != syscall.ESHUTDOWN {
		return errno
	}
	return backend.ErrStandby
}

// bounded waits for a call that cannot be interrupted. If patience runs out and
// the call succeeds later, it is undone.
func bounded(call func() error, undo func()) error {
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
	case <-time.After(patience):
		close(abandoned)
		return errNoAnswer
	}
}
