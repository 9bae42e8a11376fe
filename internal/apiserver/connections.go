package apiserver

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"slices"
	"sync"
)

// The connections on the network are bounded, since they share the process's files with the disks.
const (
	// maxUnproven is for those that have yet to show a token or a certificate. One more closes the oldest,
	// so silent connections cannot keep a real client out.
	maxUnproven = 256
	// maxProven is for the others. A request on one more is refused.
	maxProven = 1024
)

// connections tracks those of one listener.
type connections struct {
	mu       sync.Mutex
	unproven []net.Conn // Oldest first.
	proven   map[net.Conn]bool
}

type connectionKey struct{}

func newConnections() *connections { return &connections{proven: make(map[net.Conn]bool)} }

// add is an [http.Server.ConnContext].
func (c *connections) add(ctx context.Context, conn net.Conn) context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.unproven) == maxUnproven {
		c.unproven[0].(*tls.Conn).NetConn().Close() // Closing the TLS layer could wait for the peer.
		c.unproven = slices.Delete(c.unproven, 0, 1)
	}
	c.unproven = append(c.unproven, conn)
	return context.WithValue(ctx, connectionKey{}, conn)
}

// prove notes that a request's caller is known, and reports whether there is room for its connection.
func (c *connections) prove(r *http.Request) bool {
	conn := r.Context().Value(connectionKey{}).(net.Conn)
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.proven[conn] && len(c.proven) == maxProven {
		return false
	}
	c.forget(conn)
	c.proven[conn] = true
	return true
}

// changeState is an [http.Server.ConnState].
func (c *connections) changeState(conn net.Conn, state http.ConnState) {
	if state == http.StateClosed {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.forget(conn)
	}
}

func (c *connections) forget(conn net.Conn) {
	delete(c.proven, conn)
	c.unproven = slices.DeleteFunc(c.unproven, func(other net.Conn) bool { return other == conn })
}
