//go:build ceph

package ceph

import (
	"fmt"
	"net"
	"testing"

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
	servers := []string{gateways[0].address, gateways[1].address, listener.Addr().String()}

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
