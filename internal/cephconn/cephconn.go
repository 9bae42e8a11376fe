//go:build ceph

// Package cephconn connects to a Ceph cluster, and says what to do when that fails.
package cephconn

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"

	"github.com/ceph/go-ceph/rados"

	"github.com/goiser/goiser/internal/storagefile"
)

// ErrBlocklisted is the error of every call on a connection that the cluster has blocklisted. Only a new
// connection recovers from it.
const ErrBlocklisted = syscall.ESHUTDOWN

// Conn is a connection to a cluster.
type Conn struct {
	*rados.Conn
	user string
}

// Dial connects to a cluster. settings holds Ceph configuration options, and the other arguments are as in
// rbd.Options.
func Dial(configFile, user, keyring string, settings map[string]string) (*Conn, error) {
	user = cmp.Or(strings.TrimPrefix(user, "client."), "admin")
	conn, err := rados.NewConnWithUser(user)
	if err != nil {
		return nil, Errno(err)
	}
	c := &Conn{Conn: conn, user: user}
	if err = c.configure(configFile, keyring, settings); err == nil {
		err = c.connect()
	}
	if err != nil {
		c.Shutdown()
		return nil, err
	}
	return c, nil
}

func (c *Conn) configure(file, keyring string, settings map[string]string) error {
	file = cmp.Or(file, os.Getenv("CEPH_CONF"), "/etc/ceph/ceph.conf")
	for _, path := range []string{file, keyring} {
		if _, err := storagefile.ReadFile(path); path != "" && err != nil {
			return fmt.Errorf("%w: name the cluster's configuration file and keyring", err)
		}
	}
	if err := c.ReadConfigFile(file); err != nil {
		return fmt.Errorf("%q is not a Ceph configuration file: copy one from the cluster", file)
	}
	err := errors.Join(
		c.SetConfigOption("client_mount_timeout", "10"),
		c.SetConfigOption("log_to_stderr", "false"),
		c.SetConfigOption("err_to_stderr", "false"),
	)
	if keyring != "" {
		err = cmp.Or(err, c.SetConfigOption("keyring", keyring))
	}
	for name, value := range settings {
		err = cmp.Or(err, c.SetConfigOption(name, value))
	}
	return err
}

func (c *Conn) connect() error {
	err := Errno(c.Connect())
	monitors, _ := c.GetConfigOption("mon_host")
	switch {
	case err == nil:
		return nil
	case errors.Is(err, syscall.EACCES), errors.Is(err, syscall.EPERM):
		return fmt.Errorf("the cluster refused the key of client.%s: check the user and the keyring", c.user)
	case errors.Is(err, syscall.ETIMEDOUT):
		return fmt.Errorf("no monitor answered at %q: check that the cluster is up and can be reached", monitors)
	}
	return fmt.Errorf("cannot connect as client.%s (%w): check mon_host, and that the keyring has that user's key", c.user, err)
}

// OpenPool returns a context that the caller must destroy. In a full pool its writes fail, and do not wait.
func (c *Conn) OpenPool(name, namespace string) (*rados.IOContext, error) {
	pool, err := c.OpenIOContext(name)
	if errors.Is(err, rados.ErrNotFound) {
		return nil, errors.New("there is no such pool: see `ceph osd pool ls`")
	} else if err != nil {
		return nil, Errno(err)
	}
	pool.SetNamespace(namespace)
	if err := pool.SetPoolFullTry(); err != nil {
		pool.Destroy()
		return nil, Errno(err)
	}
	return pool, nil
}

// ExplainDenial gives the remedy for a lack of rights, and returns other errors as they are.
func (c *Conn) ExplainDenial(err error) error {
	if errors.Is(err, syscall.EPERM) {
		return fmt.Errorf("client.%s may not use it: give that user the capabilities `profile rbd`", c.user)
	}
	return err
}

type codedError interface {
	error
	ErrorCode() int
}

// Errno turns an error of go-ceph into a syscall.Errno, and returns other errors as they are.
func Errno(err error) error {
	if coded, ok := errors.AsType[codedError](err); ok {
		return syscall.Errno(-coded.ErrorCode())
	}
	return err
}
