package limits

import (
	"slices"
	"testing"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestHostsCountersOutlastSessionsAndDisks(t *testing.T) {
	s := newFixture(t)
	first, second, b := login(t, s.Address, "iqn.a"), login(t, s.Address, "iqn.a2"), login(t, s.Address, "iqn.b")
	first.read(0)
	first.read(1)
	second.startWrite(0, rig.Random(1, 4096))
	second.expect(scsi.StatusGood, 1)
	second.Do(0, scsi.SynchronizeCache(), 0, nil)
	second.Do(0, scsi.Read(1<<30, 1), block, nil)
	b.read(0)
	if got := s.Sessions()[0]; got.Host != "a" || got.Reads != 2 || got.Writes != 0 || got.BytesRead != 2*block || got.MeanLatency <= 0 {
		t.Errorf("the first session is %+v", got)
	}
	expect := func(when string, sessions int) {
		t.Helper()
		got := hostIn(t, s.Status(), "a")
		if got.Sessions != sessions || got.Reads != 3 || got.Writes != 1 || got.Flushes != 1 || got.Errors != 1 ||
			got.BytesRead != 2*block || got.BytesWritten != 4096 || got.LatencySamples != 5 || !got.Configured {
			t.Errorf("%s, the host has %d sessions and %+v", when, got.Sessions, got.Counters)
		}
	}
	s.EndSession(s.Sessions()[1].ID)
	expect("after a session has ended", 1)

	rig.Check(t, s.Unexport(t.Context(), "a", "vm"))
	rig.Check(t, s.Unexport(t.Context(), "b", "vm"))
	rig.Check(t, s.RemoveDisk(t.Context(), "vm"))
	expect("after a disk has gone", 1)
	if slices.ContainsFunc(s.Status().Traffic, func(flow target.Traffic) bool { return flow.Exported == "vm" }) || s.Sessions()[0].Reads != 2 {
		t.Errorf("the disk has left counters behind, or taken those of a session: %+v", s.Sessions()[0])
	}

	rig.Check(t, s.SetHost(t.Context(), target.Host{Name: "a", Initiators: []string{"iqn.new"}}))
	first.ExpectClose()
	rig.Eventually(t, "the session has gone", func() bool { return len(s.Sessions()) == 1 })
	expect("after its initiators have changed", 0)
}

func TestStrangersAreListedOnlyWhileLoggedIn(t *testing.T) {
	config := rig.Disks(rig.Memory(t, mib))
	config.Targets[0].Access = []target.Rule{{Initiator: "iqn.Named"}, {}}
	s := rig.ServeStateless(t, config)
	rig.Check(t, s.SetHost(t.Context(), target.Host{Name: "iqn.namesake", Initiators: []string{"iqn.other"}}))
	for _, name := range []string{"iqn.named", "iqn.stranger", "iqn.namesake"} {
		login(t, s.Address, name).read(0)
	}
	status := s.Status()
	if stranger, host := hostIn(t, status, "iqn.stranger"), hostIn(t, status, "iqn.namesake"); stranger.Configured || stranger.Reads != 1 || host.Reads != 0 {
		t.Errorf("the stranger is %+v, and the host that never logged in %+v", stranger, host)
	}
	for _, session := range status.Sessions {
		s.EndSession(session.ID)
	}
	status = s.Status()
	if len(status.Hosts) != 2 || hostIn(t, status, "iqn.named").Reads != 1 {
		t.Errorf("without sessions, the hosts are %+v", status.Hosts)
	}
}
