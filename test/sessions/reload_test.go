package sessions

import (
	"slices"
	"testing"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestReloadReachesOnlyTheSessionsThatItChanges(t *testing.T) {
	first, second := target.Disk{Backend: memory(t, mib)}, target.Disk{LUN: 300, Backend: memory(t, mib)}
	mapped := target.Rule{Initiator: "iqn.mapped", LUNs: map[uint16]uint16{5: 0}}
	config := configOf(first)
	config.Targets[0].Access = []target.Rule{mapped, {Initiator: "iqn.all"}, {Initiator: "iqn.revoked"}}
	s := rig.Serve(t, config)
	narrow, all, revoked := login(t, s, "iqn.mapped"), login(t, s, "iqn.all"), login(t, s, "iqn.revoked")

	next := s.Config
	next.Targets = []target.Target{{Name: rig.TargetName, Disks: []target.Disk{first, second}, Access: []target.Rule{mapped, {Initiator: "iqn.all"}}}}
	_, err := s.Reload(next)
	rig.Check(t, err)

	revoked.Send(revoked.Command(0, scsi.TestUnitReady(), 0, 0), nil)
	if sent := revoked.ExpectClose(); len(sent) > 0 {
		t.Errorf("a revoked session was sent %x", sent[0].Header[:])
	}
	if got := all.Attentions(0); !slices.Equal(got, []scsi.Code{scsi.CodeReportedLUNsChanged}) {
		t.Errorf("a session with a new disk got the attentions %v", got)
	}
	all.Attentions(300)
	if reply := all.Do(300, scsi.Read(0, 1), block, nil); reply.Status != scsi.StatusGood {
		t.Errorf("the new disk answered %+v", reply)
	}
	if got := narrow.Attentions(5); len(got) > 0 {
		t.Errorf("an untouched session got the attentions %v", got)
	}
	if reply := narrow.Do(300, scsi.TestUnitReady(), 0, nil); reply.Sense.Code != scsi.CodeLUNNotSupported {
		t.Errorf("a disk outside the map answered %+v", reply)
	}
}
