package faults

import (
	"encoding/binary"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/test/internal/rig"
)

// statefulTarget is a target in its own process, with one disk, and one initiator that sets its key.
type statefulTarget struct {
	*rig.Process
	t                 *testing.T
	address, stateDir string
	args              []string
}

func newStatefulTarget(t *testing.T) *statefulTarget {
	s := &statefulTarget{t: t, address: rig.FreeAddress(t), stateDir: t.TempDir()}
	s.args = []string{"--listen", s.address, "--iqn", rig.TargetName, "--state-dir", s.stateDir, rig.File(t, mebibyte)}
	s.Process = rig.ServeProcess(t, s.args...)
	return s
}

func (s *statefulTarget) login() *rig.Peer {
	peer := rig.Connect(s.t, s.address)
	peer.ISID = [6]byte{0x80, 1}
	peer.Login(rig.InitiatorName, rig.TargetName)
	peer.Attentions(0)
	return peer
}

// register asks for a key that outlives a power loss, and reports whether that was answered.
func (s *statefulTarget) register(peer *rig.Peer, key uint64) bool {
	list := scsi.AppendReserveOut(nil, 0, key, true)
	peer.Send(peer.Command(0, scsi.PersistentReserveOut(scsi.ActionRegisterAndIgnore, 0), iscsi.Writes, len(list)), list)
	pdu, ok := peer.Next()
	if ok && (pdu.Opcode() != iscsi.OpResponse || scsi.Status(pdu.Status()) != scsi.StatusGood) {
		s.t.Fatalf("a registration gives %x, %x", pdu.Header[:], pdu.Data)
	}
	return ok
}

func TestKilledTargetKeepsKeysAndIdentity(t *testing.T) {
	s, random := newStatefulTarget(t), rand.New(rand.NewPCG(1, 2))
	identify := func(peer *rig.Peer) []byte { return peer.Do(0, scsi.InquiryVPD(0x83, 255), 255, nil).Data }
	peer := s.login()
	identity, key := identify(peer), uint64(0)
	for range 15 {
		key++
		if !s.register(peer, key) {
			t.Fatal("the target hung up")
		}
		process, err := os.FindProcess(s.PID())
		rig.Check(t, err)
		time.AfterFunc(time.Duration(random.IntN(10000))*time.Microsecond, func() { _ = process.Kill() })
		for s.register(peer, key+1) {
			key++
		}
		s.Restart()
		peer = s.login()
		rig.Same(t, "the identity", identify(peer), identity)
		keys := peer.Do(0, scsi.PersistentReserveIn(scsi.ActionReadKeys, 64), 64, nil).Data
		if len(keys) != 16 || binary.BigEndian.Uint64(keys[8:])-key > 1 {
			t.Fatalf("the keys are %x, want the acknowledged %#x or the next", keys, key)
		}
	}
}

func TestDamagedOrNewerStateIsRefusedByName(t *testing.T) {
	s := newStatefulTarget(t)
	s.register(s.login(), 1)
	s.Kill()
	paths, _ := filepath.Glob(filepath.Join(s.stateDir, "disks", "*.json"))
	if len(paths) != 2 {
		t.Fatalf("the state is %q, want an identity and reservations", paths)
	}
	for _, path := range paths {
		data, err := os.ReadFile(path)
		rig.Check(t, err)
		good := string(data)
		for _, c := range [][2]string{
			{"", "damaged"},
			{good[:len(good)/2], "damaged"},
			{strings.Repeat("\x00", len(good)), "damaged"},
			{`{"version": 1, "state": {"what": 1}}`, "damaged"},
			{strings.Replace(good, `"version": 1`, `"version": 99`, 1), "version 99"},
		} {
			rig.Check(t, os.WriteFile(path, []byte(c[0]), 0o600))
			result := rig.Try(t, rig.Command(t, "iser-target", append([]string{"serve"}, s.args...)...))
			if result.Status != 1 || !strings.Contains(result.Stderr, path) || !strings.Contains(result.Stderr, c[1]) {
				t.Errorf("%q gives %+v, want a refusal with %q and the file's name", c[0], result, c[1])
			}
			after, _ := os.ReadFile(path)
			rig.Same(t, "the refused file", after, []byte(c[0]))
		}
		rig.Check(t, os.WriteFile(path, data, 0o600))
	}
	s.Restart()
}
