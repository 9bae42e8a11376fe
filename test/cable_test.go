package test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

// stopPromptly gives the initiators no time to log out.
func stopPromptly(t *testing.T, server *rig.Server) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if err := server.Shutdown(ctx); !errors.Is(err, context.DeadlineExceeded) {
		rig.Check(t, err)
	}
	awaitReleased(t, server)
}

const cutWrites, cutSize = 64, 4 * kib

// openWithWrites returns a session that will write zeros once it is polled.
func openWithWrites(t *testing.T, url string, options initiator.Options) *initiator.Queue {
	q, err := initiator.OpenQueue(t.Context(), url, cutWrites*cutSize, options)
	rig.Check(t, err)
	for i := range cutWrites {
		q.Submit(&initiator.Request{Op: initiator.OpWrite, Offset: int64(i * cutSize), Data: q.Memory()[i*cutSize:][:cutSize]})
	}
	return q
}

func drop(q *initiator.Queue) {
	q.Abort()
	q.Close()
}

// rewrite logs in, writes data where the zeros were to go, and logs out.
func rewrite(t *testing.T, url string, options initiator.Options, data []byte) {
	disk, err := initiator.Dial(t.Context(), url, options)
	rig.Check(t, err)
	put(t, disk, data)
	rig.Check(t, disk.Close())
}

// A cable is pulled with 64 writes outstanding, the initiator logs in again with the same ISID and
// writes anew, and only then do the old writes arrive. Last, the target stops while a session is cut off.
func TestPulledCable(t *testing.T) {
	eachTransport(t, func(t *testing.T, over transport) {
		if over == device {
			guest.Only(t, guest.SIW) // It runs on TCP, and so through a proxy.
		}
		memory := rig.Memory(t, mib)
		server := serve(t, over, rig.Disks(memory))
		options := rig.Options(t, initiator.Options{ISID: initiator.NewISID(), Depth: cutWrites, Logger: zap.NewNop()})
		cutOff := func() (*initiator.Queue, *rig.Proxy) {
			cable := rig.NewProxy(t, server.Address)
			q := openWithWrites(t, urlOf(over, cable.Address, 0), options)
			cable.BlackHole()
			sent := cable.Bytes(rig.ToTarget) + cutWrites*cutSize
			rig.Eventually(t, "the writes are on their way", func() bool {
				equal(t, "writes that have ended", len(q.Poll()), 0)
				return cable.Bytes(rig.ToTarget) >= sent
			})
			return q, cable
		}
		for round := range scaled(100, 10) {
			data := rig.Random(uint64(round), cutWrites*cutSize)
			q, cable := cutOff()
			rewrite(t, server.URL(over, 0), options, data)
			cable.Release()
			awaitReleased(t, server)
			drop(q)

			q, cable = cutOff()
			stopPromptly(t, server)
			cable.Cut()
			drop(q)
			rig.Same(t, "the disk", contents(t, memory, 0, len(data)), data)
			server = rig.Serve(t, server.Config)
		}
	})
}

// Soft-RoCE cannot go through a proxy. Changing its link's hardware address breaks the present connections without
// telling the other end, and lets new ones through. The old writes wait in the disk instead of in a proxy.
func TestGuestPulledCableOnRoCE(t *testing.T) {
	guest.Only(t, guest.RXE)
	disk := &rig.Stallable{Backend: rig.Memory(t, mib)}
	server := serve(t, device, rig.Disks(disk))
	options := rig.Options(t, initiator.Options{ISID: initiator.NewISID(), Depth: cutWrites, Logger: zap.NewNop()})
	var pulls int
	cutOff := func() (_ *initiator.Queue, resume func()) {
		q := openWithWrites(t, server.URL(device, 0), options)
		resume = disk.Stall(t)
		rig.Eventually(t, "the target has the writes", func() bool {
			q.Poll()
			return server.Status().Sessions[0].InFlight == cutWrites
		})
		pulls++
		rig.Run(t, "ip", "link", "set", "lab0", "address", fmt.Sprintf("02:00:00:00:00:%02x", pulls))
		return q, resume
	}
	for round := range 10 {
		data := rig.Random(uint64(round), cutWrites*cutSize)
		q, resume := cutOff()
		if round == 0 { // The answers meet the dead link before any login ends the session.
			resume()
			awaitReleased(t, server)
			equal(t, "RDMA errors", server.Status().RDMAErrors, 1)
			wantText(t, server.Log.String(), `"peer": "192.0.2.1:`, `"reason": "RDMA `)
		}
		time.AfterFunc(time.Duration(round)*100*time.Millisecond, resume) // Before, during or after the login.
		rewrite(t, server.URL(device, 0), options, data)
		awaitReleased(t, server)
		drop(q)
		rig.Same(t, "the disk", contents(t, disk, 0, len(data)), data)

		q, resume = cutOff()
		resume()
		stopPromptly(t, server)
		drop(q)
		server = rig.Serve(t, server.Config)
	}
}
