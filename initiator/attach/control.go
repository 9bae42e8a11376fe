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

// statusPatience is ample: a server answers from memory, whatever its disk is doing.
const statusPatience = 5 * time.Second

var errNoServer = errors.New("no process serves it")

// query is the one message of a connection to an attachment's server. The empty query asks for the
// status. A server may be of an earlier release, so these names in JSON never change.
type query struct {
	Detach bool `json:"detach,omitempty"`
	Force  bool `json:"force,omitempty"`
	// Patience bounds Reservation.
	Reservation *ReservationRequest `json:"reservation,omitempty"`
	Patience    time.Duration       `json:"patience_ns,omitempty"`
}

type answer struct {
	Error string `json:"error,omitempty"`
	// Message is for the user, after a success.
	Message      string             `json:"message,omitempty"`
	Status       Status             `json:"status,omitzero"`
	Reservations *ReservationReport `json:"reservations,omitempty"`
}

// socketIn names the socket of a folder, however long the folder's path is.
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

// ask returns an error if the server did not answer. Its own is in the reply.
func (a *Attachment) ask(ctx context.Context, request query, patience time.Duration) (reply answer, err error) {
	conn, err := a.dial()
	if err != nil {
		return reply, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(patience))
	if err = json.NewEncoder(conn).Encode(request); err == nil {
		err = json.NewDecoder(conn).Decode(&reply)
	}
	switch {
	case err == nil:
		return reply, nil
	case ctx.Err() != nil:
		return reply, ctx.Err()
	case errors.Is(err, os.ErrDeadlineExceeded):
		return reply, fmt.Errorf("its server did not answer within %v", patience)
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
