package test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestDigests(t *testing.T) {
	for _, c := range [][2]string{{"CRC32C", "None"}, {"None", "CRC32C"}, {"CRC32C", "CRC32C"}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			peer := login(t, rig.Serve(t, rig.Disks(rig.Memory(t, mib))), alice, "HeaderDigest="+c[0], "DataDigest="+c[1])
			equal(t, "the digests", [2]bool{peer.HeaderDigest, peer.DataDigest}, [2]bool{c[0] != "None", c[1] != "None"})
			ping(t, peer, []byte("needs padding"))
			data := rig.Random(1, 600*block)
			wantStatus(t, "a write", peer.Do(0, scsi.Write(0, 600, false), 0, data), scsi.StatusGood)
			rig.Same(t, "a read", peer.Do(0, scsi.Read(0, 600), len(data), nil).Data, data)
			equal(t, "the sense", peer.Do(0, scsi.Read(1<<30, 1), block, nil).Sense.Code, scsi.CodeLBAOutOfRange)
		})
	}
}

func TestDigestsCatchCorruption(t *testing.T) {
	memory := rig.Memory(t, mib)
	server := rig.Serve(t, rig.Disks(memory))
	proxy := rig.NewProxy(t, server.Address)
	disk := rig.Dial(t, urlOf(tcp, proxy.Address, 0)+"?header_digest=crc32c&data_digest=crc32c", initiator.Options{})
	// In a CDB's address, in immediate data, and in a later PDU's data.
	for i, offset := range []int{37, 1000, 300 * kib} {
		data := rig.Random(uint64(i), mib)
		proxy.FlipAfter(rig.ToTarget, offset)
		put(t, disk, data)
		rig.Same(t, "the disk", contents(t, memory, 0, mib), data)
		proxy.FlipAfter(rig.ToInitiator, offset)
		rig.Same(t, "a read", contents(t, disk, 0, mib), data)
		equal(t, "reconnects", reconnects(disk), 2*(i+1))
	}
	wantText(t, server.Log.String(), "header digest", "data digest")
}

func TestResiduals(t *testing.T) {
	peer := login(t, rig.Serve(t, rig.Disks(rig.Memory(t, mib))), alice)
	for expected, want := range map[int]iscsi.Flags{block: iscsi.Overflow, 3 * block: iscsi.Underflow} {
		reply := peer.Do(0, scsi.Read(0, 2), expected, nil)
		equal(t, "the flags", reply.Header.Flags()&(iscsi.Overflow|iscsi.Underflow), want)
		equal(t, "the residual", reply.Header.Get(iscsi.Residual), block)
		equal(t, "the length", len(reply.Data), min(expected, 2*block))
	}
}

func TestTargetAnswersPingsWhileADiskIsStalled(t *testing.T) {
	disk := &rig.Stallable{Backend: rig.Memory(t, mib)}
	peer := login(t, rig.Serve(t, rig.Disks(disk, rig.Memory(t, mib))), alice)
	_, resume := stalledWrite(t, peer, disk, rig.Random(1, block))

	unanswered := peer.Request(iscsi.OpNOPOut, iscsi.Final, true)
	unanswered.Set(iscsi.TaskTag, iscsi.NoTag)
	unanswered.Set(iscsi.TransferTag, iscsi.NoTag)
	peer.Send(unanswered, nil)
	ping(t, peer, rig.Random(2, 1000))
	wantStatus(t, "a read of another disk", peer.Do(1, scsi.Read(0, 1), block, nil), scsi.StatusGood)
	resume()
	wantStatus(t, "the write", peer.Finish(nil), scsi.StatusGood)
}

func TestInitiatorPingsFindADeadLink(t *testing.T) {
	eachTCPTransport(t, func(t *testing.T, over transport) {
		proxy := rig.NewProxy(t, rig.Serve(t, rig.Disks(rig.Memory(t, mib))).Address)
		disk := rig.Dial(t, urlOf(over, proxy.Address, 0), initiator.Options{PingInterval: 200 * time.Millisecond})
		before, connections := proxy.Bytes(rig.ToInitiator), proxy.Connections()
		rig.Eventually(t, "a ping is answered", func() bool { return proxy.Bytes(rig.ToInitiator) > before })
		proxy.Hold()
		rig.Eventually(t, "the idle initiator connects again", func() bool { return proxy.Connections() > connections })
		put(t, disk, rig.Random(1, block))
	})
}

func TestLogout(t *testing.T) {
	server := rig.Serve(t, rig.Disks(rig.Memory(t, mib)))
	peer := login(t, server, alice)
	for _, c := range [][2]byte{{iscsi.LogoutForRecovery, iscsi.LogoutNoRecovery}, {iscsi.LogoutSession, iscsi.LogoutDone}} {
		peer.Send(peer.Request(iscsi.OpLogout, iscsi.Final|iscsi.Flags(c[0]), true), nil)
		equal(t, "the response", peer.Expect(iscsi.OpLogoutResponse).Response(), c[1])
	}
	peer.ExpectClose()
	awaitReleased(t, server)
}

func TestReinstatement(t *testing.T) {
	disk := &rig.Stallable{Backend: rig.Memory(t, mib)}
	config := rig.Disks(disk)
	config.Portals = []target.Portal{{Address: "127.0.0.1:0"}, {Address: rig.FreeAddress(t)}}
	server := rig.Serve(t, config)
	old, sibling, namesake := login(t, server, alice), login(t, server, alice), rig.Connect(t, server.Address)
	namesake.ISID = old.ISID
	namesake.Login(bob, rig.TargetName)
	discovery := rig.Connect(t, server.Address)
	discovery.ISID = old.ISID
	discovery.Login(alice, "")
	_, resume := stalledWrite(t, old, disk, rig.Random(1, block))

	successor := rig.Connect(t, server.Addrs()[1].String())
	successor.ISID = old.ISID
	var stillStalled bool
	var resuming sync.WaitGroup
	resuming.Go(func() {
		time.Sleep(200 * time.Millisecond) // Time for a target that does not wait to answer too early.
		stillStalled = disk.Waiting() == 1
		resume()
	})
	successor.Login(alice, rig.TargetName)
	successor.Attentions(0)
	equal(t, "writes of the old session under way", disk.Waiting(), 0)
	resuming.Wait()
	equal(t, "the write was stalled", stillStalled, true)

	equal(t, "PDUs to the old session", len(old.ExpectClose()), 0)
	ping(t, sibling, nil)
	ping(t, namesake, nil)
}

func TestFailedLoginEvictsNobody(t *testing.T) {
	server := serveWithCHAP(t, tcp, userSecret, target.Credentials{})
	isid := [6]byte{0x80, 1, 2, 3, 4, 5}
	disk := rig.Dial(t, server.URL(tcp, 0), initiator.Options{InitiatorName: alice, ISID: isid, CHAP: userSecret})
	impostor := rig.Connect(t, server.Address)
	impostor.ISID = isid
	_, answer := challenged(t, impostor, toTarget, "5")
	response, _ := impostor.Step(security, full, answer[0], "CHAP_R=0x00")
	equal(t, "the status", response.LoginStatus(), iscsi.LoginAuthFailed)
	put(t, disk, rig.Random(1, block))
	equal(t, "reconnects", reconnects(disk), 0)
}

func TestShutdownAsksForALogout(t *testing.T) {
	server := rig.Serve(t, rig.Disks(rig.Memory(t, mib)))
	peer := login(t, server, alice)
	ping(t, peer, nil)
	done := make(chan error, 1)
	go func() { done <- server.Shutdown(t.Context()) }()
	equal(t, "the event", peer.Expect(iscsi.OpAsync).Event(), iscsi.EventLogoutRequest)
	wantStatus(t, "a last write", peer.Do(0, scsi.Write(0, 1, false), 0, make([]byte, block)), scsi.StatusGood)
	peer.Send(peer.Request(iscsi.OpLogout, iscsi.Final, true), nil)
	equal(t, "the response", peer.Expect(iscsi.OpLogoutResponse).Response(), iscsi.LogoutDone)
	rig.Check(t, <-done)
}

func TestLogoutRequestAndRestartUnderIO(t *testing.T) {
	eachTransport(t, func(t *testing.T, over transport) {
		config := rig.Disks(rig.Memory(t, 16*mib))
		config.Targets[0].Access = []target.Rule{{CHAP: userSecret, MutualCHAP: targetSecret}}
		server := serve(t, over, config)
		disk := rig.Dial(t, withSecrets(server.URL(over, 0)), initiator.Options{})
		io := rig.StartLoad(t, disk, 16, 4*kib, 64*kib)
		for range 3 {
			io.Advance(t, 32)
			ctx, cancel := context.WithTimeout(t.Context(), rig.Timeout)
			rig.Check(t, server.Shutdown(ctx))
			cancel()
			server = rig.Serve(t, server.Config)
		}
		io.Advance(t, 32)
		io.Stop(t)
		equal(t, "reconnects", reconnects(disk), 3)
		equal(t, "the transport", fmt.Sprint(server.Status().Sessions[0].Transport), over)
	})
}

func TestRedirect(t *testing.T) {
	eachTransport(t, func(t *testing.T, over transport) {
		memory := rig.Memory(t, mib)
		home := serve(t, over, rig.Disks(memory))
		front := serve(t, over, target.Config{Targets: []target.Target{{Name: rig.TargetName, Redirect: home.Address}}})
		data := rig.Random(1, 64*kib)
		put(t, rig.Dial(t, front.URL(over, 0), initiator.Options{}), data)
		rig.Same(t, "the disk", contents(t, memory, 0, len(data)), data)
		equal(t, "the transport", fmt.Sprint(home.Status().Sessions[0].Transport), over)

		if over == tcp {
			response, keys := rig.Connect(t, front.Address).Step(operational, full, fromAlice, toTarget)
			equal(t, "the status", response.LoginStatus(), iscsi.LoginMovedTemporarily)
			equal(t, "the address", keys["TargetAddress"], home.Address)
			wantText(t, rig.Run(t, "iscsi-inq", front.URL(tcp, 0)), "DIRECT_ACCESS")
		}

		home.Config.Targets = []target.Target{{Name: rig.TargetName, Redirect: front.Address, Access: []target.Rule{{}}}}
		_, err := home.Reload(home.Config)
		rig.Check(t, err)
		_, err = initiator.Dial(t.Context(), front.URL(over, 0), rig.Options(t, initiator.Options{}))
		wantText(t, fmt.Sprint(err), "redirect")
	})
}

// The built-in provider breaks the connection if a message finds no receive.
func TestFullWindowWithResets(t *testing.T) {
	eachTransport(t, func(t *testing.T, over transport) {
		const workers = 160
		server := serve(t, over, rig.Disks(&rig.Stallable{Backend: rig.Memory(t, workers*mib)}))
		disk := rig.Dial(t, server.URL(over, 0), initiator.Options{Depth: 256})
		io := rig.StartLoad(t, disk, workers, mib, 4*kib, 4*kib, 4*kib, 4*kib, 4*kib, 4*kib, 4*kib, 4*kib, 4*kib, 4*kib, 4*kib, 4*kib, 4*kib, 4*kib, 4*kib)
		for range scaled(10, 2) {
			io.Advance(t, workers/2)
			rig.Check(t, disk.Reset(t.Context(), initiator.ResetLUN))
		}
		io.Stop(t)
		equal(t, "reconnects", reconnects(disk), 0)
	})
}
