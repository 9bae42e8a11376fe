//go:build ceph

package ceph

import (
	"fmt"
	"io"
	"net"
	"testing"
	"time"

	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

// The cluster and the gateways stay on this machine. The guest has the kernel's initiator and multipathd,
// and says when a gateway is to die or to come back.
func TestMultipathFollowsATakeover(t *testing.T) {
	t.Parallel()
	image := newImage(t, "16M")
	gateways := []gateway{serve(t, "rbd:"+image), serve(t, "rbd:"+image)}
	gateways[1].login(t, "a").seesActive(1)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	rig.Check(t, err)
	servers := []string{relayWhenUp(t, gateways[0].address), relayWhenUp(t, gateways[1].address), listener.Addr().String()}

	ended := make(chan struct{})
	defer func() { <-ended }()
	go func() {
		defer close(ended)
		defer listener.Close()
		t.Run("guest", func(t *testing.T) { guest.Run(t, guest.Options{Forward: servers}, "./test/multipath", "^TestTakeover") })
	}()
	orders, err := listener.Accept()
	if err != nil {
		return // The guest has ended without a word, and its subtest says why.
	}
	defer orders.Close()
	for {
		var action string
		var number int
		if _, err := fmt.Fscanln(orders, &action, &number); err != nil {
			return
		}
		if action == "kill" {
			gateways[number].Kill()
		} else {
			gateways[number].Restart()
		}
		fmt.Fprintln(orders, "done")
	}
}

// relayWhenUp returns an address that leads to a gateway, and on which a connection waits while that is down.
// QEMU accepts each of the guest's connections itself. Without the relay, open-iscsi would see a dead gateway
// accept a connection and close it in mid-login again and again, which no real one does.
func relayWhenUp(t *testing.T, gateway string) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	rig.Check(t, err)
	t.Cleanup(func() { listener.Close() })
	ctx := t.Context()
	relay := func(client net.Conn) {
		defer client.Close()
		for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
			if server, err := net.Dial("tcp", gateway); err == nil {
				go func() {
					_, _ = io.Copy(server, client)
					server.Close()
				}()
				_, _ = io.Copy(client, server)
				return
			}
		}
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go relay(client)
		}
	}()
	return listener.Addr().String()
}
