package lun

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goiser/goiser/internal/scsi"
)

var (
	reserve6        = cdb("16")
	release6        = cdb("17")
	readKeys        = scsi.PersistentReserveIn(scsi.ActionReadKeys, 0xffff)
	readReservation = scsi.PersistentReserveIn(scsi.ActionReadReservation, 255)
)

func (h *host) prout(want string, action scsi.ServiceAction, t scsi.ReservationType, key, actionKey uint64) {
	h.t.Helper()
	h.want(want, scsi.PersistentReserveOut(action, t), scsi.AppendReserveOut(nil, key, actionKey, false))
}

func (h *host) writes(want string) {
	h.t.Helper()
	h.want(want, scsi.Write(0, 1, false), filled(1))
}

// registered returns hosts with the keys 1, 2 and so on.
func registered(t *testing.T, d *Disk, count int) (hosts []*host) {
	for i := range count {
		h := connect(t, fmt.Sprint(i+1), d)
		h.prout(good, scsi.ActionRegister, 0, 0, uint64(i+1))
		hosts = append(hosts, h)
	}
	return hosts
}

// ESXi formats a LUN under RESERVE(6).
func TestReserve6(t *testing.T) {
	d := newDisk(t, Config{})
	b := connect(t, "b", d)
	for _, letGo := range []func(*host){
		func(a *host) { a.want(good, release6, nil) },
		(*host).Close,
		func(*host) {
			b.wait(b.manage(ResetTarget))
			b.writes("6/2900")
		},
	} {
		a := connect(t, "a", d)
		a.want(good, reserve6, nil)
		a.writes(good)
		a.want(conflict, readKeys, nil)
		a.prout(conflict, scsi.ActionRegister, 0, 0, 1)
		b.want(good, release6, nil)
		b.want(conflict, reserve6, nil)
		b.want(conflict, scsi.Read(0, 1), nil)
		b.writes(conflict)
		b.get(scsi.Inquiry(36))
		letGo(a)
		b.writes(good)
	}
}

func TestReserve6BesideRegistrations(t *testing.T) {
	d := newDisk(t, Config{})
	a, other := registered(t, d, 1)[0], connect(t, "other", d)
	a.want(conflict, reserve6, nil)
	a.prout(good, scsi.ActionReserve, scsi.WriteExclusive, 1, 0)
	a.want(good, reserve6, nil)
	other.want(conflict, release6, nil)
	other.get(scsi.Read(0, 1))
}

// Windows validates a cluster this way.
func TestReadBackAndPreempt(t *testing.T) {
	d := newDisk(t, Config{})
	a, b := registered(t, d, 1)[0], connect(t, "b", d)
	a.prout(good, scsi.ActionReserve, scsi.WriteExclusiveRegistrantsOnly, 1, 0)
	for _, h := range []*host{a, b} {
		h.replies(readReservation, "00000001 00000010 0000000000000001 00000000 00 05 0000")
	}
	b.prout(conflict, scsi.ActionPreempt, scsi.WriteExclusiveRegistrantsOnly, 0, 1)
	b.prout(good, scsi.ActionRegisterAndIgnore, 0, 99, 2)
	b.prout(conflict, scsi.ActionPreempt, scsi.WriteExclusiveRegistrantsOnly, 2, 7)
	b.prout(invalidList, scsi.ActionPreempt, scsi.WriteExclusiveRegistrantsOnly, 2, 0)
	b.prout(invalidCDB, scsi.ActionPreempt, 2, 2, 1)
	a.writes(good)
	b.prout(good, scsi.ActionPreempt, scsi.WriteExclusiveRegistrantsOnly, 2, 1)
	a.writes(wasPreempted)
	a.writes(conflict)
	b.writes(good)
	a.replies(readKeys, "00000003 00000008 0000000000000002")
	a.replies(scsi.PersistentReserveIn(scsi.ActionReadFullStatus, 255), fmt.Sprintf(
		"00000003 00000040 0000000000000002 00000000 01 05 00000000 0001 00000028 45000024 %x00", "iqn.2026-01.test:b,i,0x800000000001"))
}

func TestAccessByType(t *testing.T) {
	for kind, allowed := range map[scsi.ReservationType][4]string{
		// A registrant's read and write, then a stranger's.
		scsi.WriteExclusive:                 {good, conflict, good, conflict},
		scsi.ExclusiveAccess:                {conflict, conflict, conflict, conflict},
		scsi.WriteExclusiveRegistrantsOnly:  {good, good, good, conflict},
		scsi.ExclusiveAccessRegistrantsOnly: {good, good, conflict, conflict},
		scsi.WriteExclusiveAllRegistrants:   {good, good, good, conflict},
		scsi.ExclusiveAccessAllRegistrants:  {good, good, conflict, conflict},
	} {
		t.Run(kind.String(), func(t *testing.T) {
			d := newDisk(t, Config{})
			hosts, stranger := registered(t, d, 2), connect(t, "stranger", d)
			holder, registrant := hosts[0], hosts[1]
			holder.prout(good, scsi.ActionReserve, kind, 1, 0)
			holder.prout(good, scsi.ActionReserve, kind, 1, 0)
			holder.writes(good)
			for i, h := range []*host{registrant, stranger} {
				h.want(good, scsi.TestUnitReady(), nil)
				h.want(allowed[2*i], scsi.Read(0, 1), nil)
				h.writes(allowed[2*i+1])
			}

			holder.prout(good, scsi.ActionRegister, 0, 1, 0)
			if kind.HeldByAll() {
				stranger.writes(conflict)
				stranger.want(conflict, cdb("1b 00 0000 00"), nil)
				registrant.prout(good, scsi.ActionRegister, 0, 2, 0)
			} else if kind.AdmitsRegistrants() {
				registrant.writes(wasReleased)
			}
			registrant.writes(good)
			stranger.writes(good)
		})
	}
}

func TestReleaseAndClear(t *testing.T) {
	hosts := registered(t, newDisk(t, Config{}), 2)
	a, b := hosts[0], hosts[1]
	a.prout(conflict, scsi.ActionRegister, 0, 5, 6)
	a.prout(invalidCDB, scsi.ActionReserve, 0x11, 1, 0)
	a.want(badLength, cdb("5f 00 00 0000 00000017"), make([]byte, 23))
	a.want(invalidList, cdb("5f 00 00 0000 00000018"), unhex("%016x %016x 00000000 08000000", 1, 1))
	a.want(invalidList, cdb("5f 00 00 0000 00000018"), scsi.AppendReserveOut(nil, 1, 9, true)) // nowhere to store it

	a.prout(good, scsi.ActionReserve, scsi.ExclusiveAccessRegistrantsOnly, 1, 0)
	a.prout(conflict, scsi.ActionReserve, scsi.ExclusiveAccess, 1, 0)
	b.prout(conflict, scsi.ActionReserve, scsi.ExclusiveAccessRegistrantsOnly, 2, 0)
	b.prout(good, scsi.ActionRelease, scsi.ExclusiveAccessRegistrantsOnly, 2, 0)
	a.prout("5/2604", scsi.ActionRelease, scsi.ExclusiveAccess, 1, 0)
	a.prout(good, scsi.ActionRelease, scsi.ExclusiveAccessRegistrantsOnly, 1, 0)
	a.replies(readReservation, "00000002 00000000")
	b.writes(wasReleased)

	b.prout(good, scsi.ActionClear, 0, 2, 0)
	a.writes("6/2a03")
	b.replies(readKeys, "00000003 00000000")
}

func TestPreemptChangesType(t *testing.T) {
	hosts := registered(t, newDisk(t, Config{}), 3)
	a, b, c := hosts[0], hosts[1], hosts[2]
	a.prout(good, scsi.ActionReserve, scsi.WriteExclusive, 1, 0)
	a.prout(good, scsi.ActionPreempt, scsi.WriteExclusiveAllRegistrants, 1, 1)
	b.writes(wasReleased)
	b.replies(readReservation, "00000004 00000010 0000000000000000 00000000 00 07 0000")
	b.prout(good, scsi.ActionPreempt, scsi.ExclusiveAccess, 2, 0)
	b.replies(readKeys, "00000005 00000008 0000000000000002")
	for _, want := range []string{wasPreempted, wasReleased, conflict} {
		c.writes(want)
	}
	// Preempting one's own registration aborts everything but the command itself.
	b.prout(good, scsi.ActionRelease, scsi.ExclusiveAccess, 2, 0)
	b.prout(good, scsi.ActionPreemptAndAbort, 0, 2, 2)
	b.replies(readKeys, "00000006 00000000")
}

func TestRegisterAndMove(t *testing.T) {
	d := newDisk(t, Config{})
	a, b := registered(t, d, 1)[0], connect(t, "b", d)
	move := func(want, name string) {
		t.Helper()
		list := unhex("%016x %016x 00 02 0001 00000028 45000024 %x00", 1, 2, name)
		a.want(want, cdb("5f 07 00 0000 %08x", len(list)), list)
	}
	move(conflict, "IQN.2026-01.test:b,i,0x800000000001")
	a.prout(good, scsi.ActionReserve, scsi.ExclusiveAccess, 1, 0)
	move(invalidList, "iqn.2026-01.test:1,i,0x800000000001")
	move(invalidList, "iqn.2026-01.test:b,i,0x80000000000z")
	move(good, "IQN.2026-01.test:b,i,0x800000000001")
	a.writes(conflict)
	b.writes(good)
	b.replies(readKeys, "00000002 00000008 0000000000000002")
}

func TestRegistrationsAreBounded(t *testing.T) {
	d := newDisk(t, Config{})
	registered(t, d, maxRegistrations)
	connect(t, "late", d).prout("5/5504", scsi.ActionRegister, 0, 0, 1)
}

func TestPreemptAndAbortEndsTheVictimsCommandsFirst(t *testing.T) {
	d, s := stalledDisk(t, "write")
	defer s.end()
	hosts := registered(t, d, 2)
	victim, winner := hosts[0], hosts[1]
	victim.prout(good, scsi.ActionReserve, scsi.WriteExclusive, 1, 0)
	inBackend := victim.send(scsi.Write(0, 1, false), filled(1))
	s.await(1)
	behindIt := victim.send(scsi.Write(0, 2, false), filled(2, 2))
	withoutData := victim.admit(victim.command(scsi.Write(2, 1, false), filled(3)))

	// The victim's goroutine does nothing meanwhile.
	preempt := winner.send(scsi.PersistentReserveOut(scsi.ActionPreemptAndAbort, scsi.WriteExclusive), scsi.AppendReserveOut(nil, 2, 1, false))
	winner.pending(preempt)
	for !inBackend.Aborted() {
		winner.pending(preempt)
	}
	s.end()
	winner.ends(preempt, good)
	winner.holds(0, 1, 0, 0)

	for _, c := range []*Command{inBackend, behindIt, victim.start(withoutData)} {
		victim.ends(c, aborted)
	}
	victim.writes(wasPreempted)
	winner.holds(0, 1, 0, 0)
}

func TestConflictHoldsAtExecution(t *testing.T) {
	eachBackend(t, func(t *testing.T, d *Disk) {
		a, b := connect(t, "a", d), connect(t, "b", d)
		late := b.admit(b.command(scsi.Write(0, 1, false), filled(1)))
		a.want(good, reserve6, nil)
		b.ends(b.start(late), conflict)
		a.holds(0, 0)
	})
}

// No disk is closed before the next opens: the server was killed.
func TestReservationsPersist(t *testing.T) {
	config := Config{ReservationFile: filepath.Join(t.TempDir(), "reservations.json")}
	capabilities := scsi.PersistentReserveIn(scsi.ActionReportCapabilities, 8)
	register := scsi.PersistentReserveOut(scsi.ActionRegister, 0)
	const key = 0xfedcba9876543210
	a := connect(t, "a", newDisk(t, config))
	a.replies(capabilities, "0008 15 b0 ea01 0000")
	a.want(good, register, scsi.AppendReserveOut(nil, 0, key, true))
	a.prout(good, scsi.ActionReserve, scsi.WriteExclusive, key, 0)

	d := newDisk(t, config)
	connect(t, "b", d).writes(conflict)
	a = connect(t, "a", d)
	a.writes(good)
	a.replies(readKeys, "00000000 00000008 fedcba9876543210")
	a.replies(capabilities, "0008 15 b1 ea01 0000")
	a.want(good, register, scsi.AppendReserveOut(nil, key, key, false))

	connect(t, "b", newDisk(t, config)).writes(good)
}

func TestUnstoredRegistrationIsNotMade(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "state")
	a := connect(t, "a", newDisk(t, Config{ReservationFile: filepath.Join(dir, "reservations.json")}))
	if err := os.WriteFile(dir, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	a.want("4/4400", scsi.PersistentReserveOut(scsi.ActionRegister, 0), scsi.AppendReserveOut(nil, 0, 1, true))
	a.replies(readKeys, "00000000 00000000")
}

func TestDamagedReservationsAreRefused(t *testing.T) {
	path := filepath.Join(t.TempDir(), "reservations.json")
	if err := os.WriteFile(path, []byte(`{"version":1,"state":{"type":1,"persist":true}}`), 0o600); err != nil {
		t.Fatal(err)
	}
	_, err := Open(Config{Queue: queueOf(t, newMemory(t)), Identity: newIdentity(), ReservationFile: path})
	if err == nil || !strings.Contains(err.Error(), path) {
		t.Errorf("got %v", err)
	}
}
