package apiserver

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"syscall"

	"golang.org/x/sys/unix"
)

type processKey struct{}

// withProcess notes who is at the other end of a connection to the control socket. The socket's
// permissions have admitted that process already, so this is only for the log.
func withProcess(ctx context.Context, conn net.Conn) context.Context {
	name := "an unknown process"
	if socket, ok := conn.(syscall.Conn); ok {
		if raw, err := socket.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { // It fails only if the connection is closed.
				if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
					name = fmt.Sprintf("uid %d, pid %d", peer.Uid, peer.Pid)
				}
			})
		}
	}
	return context.WithValue(ctx, processKey{}, name)
}

func identifyProcess(r *http.Request) (caller, error) {
	return caller{name: r.Context().Value(processKey{}).(string)}, nil
}
