package attach

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// statusTimeout is ample, since a server answers from memory, whatever its disk is doing.
const statusTimeout = 5 * time.Second

var errNoServer = errors.New("no process serves it")

// query is the one message of a connection to an attachment's server. The empty query asks for the
// status. A server may be of an earlier release, so these names in JSON never change.
type query struct {
	Detach bool `json:"detach,omitempty"`
	Force  bool `json:"force,omitempty"`
	// Timeout bounds Reservation.
	Reservation *ReservationRequest `json:"reservation,omitempty"`
	Timeout     time.Duration       `json:"patience_ns,omitempty"`
}

type answer struct {
	Error string `json:"error,omitempty"`
	// Message is for the user, after a success.
	Message      string             `json:"message,omitempty"`
	Status       Status             `json:"status,omitzero"`
	Reservations *ReservationReport `json:"reservations,omitempty"`
}

// socketIn returns the name of the control socket in a folder. It goes through /proc, because a socket's name
// may have only 107 bytes, and the folder's own may be longer.
func socketIn(dir *os.File) string {
	return fmt.Sprintf("/proc/self/fd/%d/control", dir.Fd())
}

// listen opens the socket of a locked attachment, whose folder keeps other users out.
func (a *Attachment) listen() (net.Listener, error) {
	_ = os.Remove(socketIn(a.lock))
	listener, err := net.Listen("unix", socketIn(a.lock))
	if err != nil {
		return nil, fmt.Errorf("make a socket in %s: %w", a.dir, err)
	}
	return listener, nil
}

// dial fails with errNoServer if nothing listens.
func (a *Attachment) dial() (*net.UnixConn, error) {
	dir, err := os.Open(a.dir)
	var conn *net.UnixConn
	if err == nil {
		defer dir.Close()
		conn, err = net.DialUnix("unix", nil, &net.UnixAddr{Name: socketIn(dir)})
	}
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ECONNREFUSED) {
		return nil, errNoServer
	}
	return conn, err
}

// ask sends a query to the attachment's server. It fails only if the server does not answer. An error of the
// server's is in the reply.
func (a *Attachment) ask(ctx context.Context, request query, timeout time.Duration) (reply answer, err error) {
	conn, err := a.dial()
	if err != nil {
		return reply, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(timeout))
	if err = json.NewEncoder(conn).Encode(request); err == nil {
		err = json.NewDecoder(conn).Decode(&reply)
	}
	switch {
	case err == nil:
		return reply, nil
	case ctx.Err() != nil:
		return reply, ctx.Err()
	case errors.Is(err, os.ErrDeadlineExceeded):
		return reply, fmt.Errorf("its server did not answer within %v", timeout)
	}
	return reply, errNoServer
}

// kill ends the process that listens on the attachment's socket.
func (a *Attachment) kill() error {
	conn, err := a.dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	_ = raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err != nil || peer.Pid <= 0 {
		return errors.New("its server does not answer, and runs in another container; end it there")
	}
	return unix.Kill(int(peer.Pid), unix.SIGKILL)
}
