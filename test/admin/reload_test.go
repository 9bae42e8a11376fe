package admin

import (
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/test/internal/rig"
)

const otherInitiator = "iqn.2026-01.test.lab:other"

func expectAttention(t *testing.T, peer *rig.Peer, want scsi.Code) {
	t.Helper()
	if got := peer.Attentions(0); !slices.Contains(got, want) {
		t.Errorf("LUN 0 has the unit attentions %v, want %v", got, want)
	}
}

// Users of other targets could not grow a file, and had their edits overwritten.
func TestADiskGrowsUnderLoadAndShrinksOnlyOnRequest(t *testing.T) {
	for _, scheme := range []string{"iscsi", "iser+tcp"} {
		t.Run(scheme, func(t *testing.T) {
			t.Parallel()
			const entry = "[[target.disk]]\nlun = 0\npath = 'disk.img'\ncreate = true\nsize = '%dM'\nallow_shrink = %t\n"
			s := newSite(t, fmt.Sprintf(entry, 64, false)).start()
			watcher := s.login(otherInitiator)
			watcher.Attentions(0)
			disk, err := s.dial(scheme, initiator.Options{})
			rig.Check(t, err)
			finish := load(t, disk)
			expectSize := func(want int64) {
				t.Helper()
				rig.Eventually(t, "the initiator sees the size", func() bool { return disk.Size() == want })
				if info, err := os.Stat(s.path("disk.img")); err != nil || info.Size() != want {
					t.Fatalf("the file: %v, %v", info, err)
				}
			}

			s.write(fmt.Sprintf(entry, 128, false))
			s.Signal(syscall.SIGHUP)
			expectSize(128 << 20)
			expectAttention(t, watcher, scsi.CodeCapacityChanged)
			last := rig.Random(1, 512)
			_, err = disk.WriteAt(last, 128<<20-512)
			rig.Check(t, err)

			s.write(fmt.Sprintf(entry, 32, false))
			if refusal := s.run("reload"); refusal.Status != 1 || !strings.Contains(refusal.Stderr, "target.toml:13: target.disk.size: ") || !strings.Contains(refusal.Stderr, "allow_shrink") {
				t.Errorf("shrinking: %+v", refusal)
			}
			content, err := os.ReadFile(s.path("disk.img"))
			rig.Check(t, err)
			rig.Same(t, "the last block", content[128<<20-512:], last)

			s.write(fmt.Sprintf(entry, 32, true))
			s.reload()
			expectSize(32 << 20)
			expectAttention(t, watcher, scsi.CodeCapacityChanged)
			finish()
		})
	}
}

// Users of other targets lost their configuration when storage was late at boot.
func TestAMissingFileAndABadReloadHarmNothingElse(t *testing.T) {
	t.Parallel()
	body := fmt.Sprintf("disk = [{lun = 0, path = %q}, {lun = 1, path = %q}, {lun = 2, path = 'late.img'}]\n", rig.File(t, 1<<20), rig.File(t, 1<<20))
	s := newSite(t, body)
	written, err := os.ReadFile(s.file)
	rig.Check(t, err)
	peer := s.start().login(otherInitiator)
	disk, err := s.dial("iscsi", initiator.Options{})
	rig.Check(t, err)
	finish := load(t, disk)
	expectKeys := func(want ...scsi.SenseKey) {
		t.Helper()
		for lun, key := range want {
			peer.Attentions(uint16(lun))
			if reply := peer.Do(uint16(lun), scsi.Read(0, 1), 512, nil); reply.Sense.Key != key || key == 0 && len(reply.Data) != 512 {
				t.Errorf("LUN %d answers %v, %v", lun, reply.Status, reply.Sense)
			}
		}
	}
	expectKeys(0, 0, scsi.KeyNotReady)
	s.expectHTTP("/healthz", 503, "LUN 2 is not ready")
	identity := s.status().Disks[2].NAA

	rig.Check(t, os.WriteFile(s.path("late.img"), make([]byte, 1<<20), 0o600))
	// The server may have found the file by itself, and then says so in its log.
	if first, second := s.reload(), s.reload(); first == "no changes\n" {
		rig.Eventually(t, "the log tells of the disk", func() bool { return strings.Contains(s.Log(), "come right") })
	} else if !strings.Contains(first, "LUN 2") || second != "no changes\n" {
		t.Errorf("the reloads said %q and %q", first, second)
	}
	expectKeys(0, 0, 0)
	s.expectHTTP("/healthz", 200, "ok")
	before := s.status().Disks
	if before[2].NAA != identity {
		t.Errorf("the disk was %s, and is %s", identity, before[2].NAA)
	}
	now, err := os.ReadFile(s.file)
	rig.Check(t, err)
	rig.Same(t, "the configuration file", now, written)

	s.write("disk = [{lun = 0, pth = 'other.img'}]\n")
	if refusal := s.run("reload"); refusal.Status != 1 || !strings.Contains(refusal.Stderr, "target.toml:9: target.disk.pth: unknown key") {
		t.Errorf("with a typo: %+v", refusal)
	}
	s.expectHTTP("/metrics", 200, "iser_target_last_reload_successful 0")
	expectKeys(0, 0, 0)
	finish()

	s.write(body)
	if after := s.status().Disks; !reflect.DeepEqual(after, before) {
		t.Errorf("after the bad reload: %+v, want %+v", after, before)
	}
	s.Restart()
	if !reflect.DeepEqual(s.status().Disks, before) {
		t.Errorf("after a crash: %+v, want %+v", s.status().Disks, before)
	}
}

func TestDisksComeAndGoUnderLoad(t *testing.T) {
	t.Parallel()
	const first = "[[target.disk]]\nlun = 0\npath = 'memory:1M'\n"
	s := newSite(t, first).start()
	peer := s.login(otherInitiator)
	disk, err := s.dial("iser+tcp", initiator.Options{})
	rig.Check(t, err)
	finish := load(t, disk)
	file := rig.File(t, 1<<20, 42)
	for lun := uint16(1); lun <= 3; lun++ { // The file is opened anew each time, so it must have been let go.
		peer.Attentions(0)
		s.write(fmt.Sprintf("%s[[target.disk]]\nlun = %d\npath = %q\n", first, lun, file))
		s.reload()
		expectAttention(t, peer, scsi.CodeReportedLUNsChanged)
		peer.Attentions(lun)
		if reply := peer.Do(lun, scsi.Read(0, 1), 512, nil); len(reply.Data) != 512 || reply.Data[0] != 42 {
			t.Errorf("the new LUN answers %v", reply.Sense)
		}
		s.write(first)
		s.reload()
		expectAttention(t, peer, scsi.CodeReportedLUNsChanged)
		if reply := peer.Do(lun, scsi.Read(0, 1), 512, nil); reply.Sense.Code != scsi.CodeLUNNotSupported {
			t.Errorf("the removed LUN answers %v", reply.Sense)
		}
	}
	finish()
}

func TestRevokedAccessEndsAtOnce(t *testing.T) {
	t.Parallel()
	kept := fmt.Sprintf("[[target.disk]]\nlun = 0\npath = 'memory:1M'\n[[target.allow]]\ninitiator = %q\nuser = 'me'\nsecret_file = 'secret'\n", rig.InitiatorName)
	s := newSite(t, kept+fmt.Sprintf("[[target.allow]]\ninitiator = %q\n", otherInitiator))
	rig.Check(t, os.WriteFile(s.path("secret"), []byte("first-secret-123\r\n"), 0o600))
	revoked := s.start().login(otherInitiator)
	disk, err := s.dial("iscsi", initiator.Options{CHAP: initiator.Credentials{User: "me", Secret: "first-secret-123"}})
	rig.Check(t, err)
	finish := load(t, disk)

	s.write(kept)
	s.reload()
	revoked.ExpectClose()
	finish()

	rig.Check(t, os.WriteFile(s.path("secret"), []byte("second-secret-45"), 0o600))
	changes := s.reload()
	rig.Eventually(t, "the old secret's session ends", func() bool { return len(s.status().Sessions) == 0 })
	_, err = s.dial("iscsi", initiator.Options{CHAP: initiator.Credentials{User: "me", Secret: "second-secret-45"}})
	rig.Check(t, err)
	if text := changes + s.Log(); strings.Contains(text, "-secret-") {
		t.Errorf("a secret is shown:\n%s", text)
	}
}
