// Package sockettest makes connected sockets for tests.
package sockettest

import (
	"net"
	"testing"

	"github.com/goiser/goiser/internal/socket"
)

// Pair returns the ends of a TCP connection on loopback, which are closed when the test ends.
func Pair(t testing.TB) (near, far *socket.Conn) {
	t.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	adopt := func(tcp *net.TCPConn, err error) (conn *socket.Conn) {
		if err == nil {
			_ = tcp.SetLinger(0) // Otherwise a fuzzer would run out of ports.
			conn, err = socket.Adopt(tcp)
		}
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	return adopt(net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))), adopt(listener.AcceptTCP())
}
