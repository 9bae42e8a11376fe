package apiserver

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"slices"
	"sync"
)

// The number of network connections is bounded, because they use up file descriptors that the disks need too.
const (
	// maxUnauthenticated bounds the connections that have not yet sent a valid token or certificate. At the limit, a new
	// connection closes the oldest, so that idle connections cannot lock a real client out.
	maxUnauthenticated = 256
	// maxAuthenticated bounds the authenticated connections. At the limit, a request on a new connection is refused.
	maxAuthenticated = 1024
)

// connections tracks the connections of one listener.
type connections struct {
	mu              sync.Mutex
	unauthenticated []net.Conn // Oldest first.
	authenticated   map[net.Conn]bool
}

type connectionKey struct{}

func newConnections() *connections { return &connections{authenticated: make(map[net.Conn]bool)} }

// add is an [http.Server.ConnContext].
func (c *connections) add(ctx context.Context, conn net.Conn) context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.unauthenticated) == maxUnauthenticated {
		c.unauthenticated[0].(*tls.Conn).NetConn().Close() // Closing the TLS layer could wait for the peer.
		c.unauthenticated = slices.Delete(c.unauthenticated, 0, 1)
	}
	c.unauthenticated = append(c.unauthenticated, conn)
	return context.WithValue(ctx, connectionKey{}, conn)
}

// markAuthenticated marks a request's connection as authenticated. It returns false if there are too many of those.
func (c *connections) markAuthenticated(r *http.Request) bool {
	conn := r.Context().Value(connectionKey{}).(net.Conn)
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.authenticated[conn] && len(c.authenticated) == maxAuthenticated {
		return false
	}
	c.forget(conn)
	c.authenticated[conn] = true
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
	delete(c.authenticated, conn)
	c.unauthenticated = slices.DeleteFunc(c.unauthenticated, func(other net.Conn) bool { return other == conn })
}
