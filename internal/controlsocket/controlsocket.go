// Package controlsocket listens on and dials the Unix socket in a server's state directory. The socket has a
// folder of its own, which only the server's user and root may enter.
package controlsocket

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
)

const folder = "control"

// socketIn returns a path to the socket through its open folder, because a Unix socket's address holds only 107
// bytes and the real path may be longer.
func socketIn(dir *os.File) string { return fmt.Sprintf("/proc/self/fd/%d/socket", dir.Fd()) }

// listener keeps open the folder through which its socket is removed.
type listener struct {
	net.Listener
	dir *os.File
}

func (l listener) Close() error { return errors.Join(l.Listener.Close(), l.dir.Close()) }

// Listen replaces any socket that is there, so the caller must have locked the state directory.
func Listen(stateDir string) (net.Listener, error) {
	path := filepath.Join(stateDir, folder)
	fail := func(err error) (net.Listener, error) {
		return nil, fmt.Errorf("cannot make the control socket in %q: %w; choose another state directory", path, err)
	}
	if err := errors.Join(os.MkdirAll(path, 0o700), os.Chmod(path, 0o700)); err != nil {
		return fail(err)
	}
	dir, err := os.Open(path)
	if err != nil {
		return fail(err)
	}
	os.Remove(socketIn(dir))
	socket, err := net.Listen("unix", socketIn(dir))
	if err != nil {
		dir.Close()
		return fail(err)
	}
	return listener{socket, dir}, nil
}

// Dial connects to the server that holds a state directory.
func Dial(ctx context.Context, stateDir string) (net.Conn, error) {
	dir, err := os.Open(filepath.Join(stateDir, folder))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return new(net.Dialer).DialContext(ctx, "unix", socketIn(dir))
}
