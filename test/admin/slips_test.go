package admin

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/test/internal/rig"
)

// newTenants returns a running site with the files a.img and b.img, which start with their letters.
func newTenants(t *testing.T, body string) *site {
	s := newSite(t, body)
	for _, name := range []string{"a", "b"} {
		rig.Check(t, os.WriteFile(s.path(name+".img"), append([]byte(name), make([]byte, 1<<20-1)...), 0o600))
	}
	return s.start()
}

func diskEntry(lun int, name string) string {
	return fmt.Sprintf("[[target.disk]]\nlun = %d\npath = '%s.img'\n", lun, name)
}

func ruleEntry(initiator, rest string) string {
	return fmt.Sprintf("[[target.allow]]\ninitiator = %q\n%s\n", initiator, rest)
}

func expectLetter(t *testing.T, host *rig.Peer, lun uint16, want string) {
	t.Helper()
	host.Attentions(lun)
	if reply := host.Do(lun, scsi.Read(0, 1), 512, nil); !strings.HasPrefix(string(reply.Data), want) {
		t.Fatalf("LUN %d answers %v, %.1q, want %q", lun, reply.Sense, reply.Data, want)
	}
}

func (s *site) expectSwapRefused(args ...string) {
	s.t.Helper()
	result := s.run(append([]string{"reload"}, args...)...)
	for _, part := range []string{"LUN 0 of " + rig.TargetName, otherInitiator, "a.img", "b.img", "--force"} {
		if result.Status != 1 || !strings.Contains(result.Stderr, part) {
			s.t.Fatalf("want a refusal with %q, got %+v", part, result)
		}
	}
}

func logOut(host *rig.Peer) {
	host.Send(host.Request(iscsi.OpLogout, iscsi.Final, true), nil)
	host.ExpectClose()
}

func (s *site) awaitNoSession() {
	rig.Eventually(s.t, "no session is left", func() bool { return len(s.status().Sessions) == 0 })
}

func TestEveryKindOfSwapIsRefusedUnlessForced(t *testing.T) {
	both := diskEntry(0, "a") + diskEntry(1, "b")
	own, wide := ruleEntry(otherInitiator, "luns = ['0=0']"), ruleEntry("any", "luns = ['0=1']")
	for name, c := range map[string]struct{ before, after string }{
		"map":           {both + own, both + ruleEntry(otherInitiator, "luns = ['0=1']")},
		"path":          {diskEntry(0, "a"), diskEntry(0, "b")},
		"numbers":       {both, diskEntry(1, "a") + diskEntry(0, "b")},
		"under a map":   {both + own, diskEntry(1, "a") + diskEntry(0, "b") + own},
		"rule order":    {both + own + wide, both + wide + own},
		"rule removed":  {both + own + wide, both + wide},
		"map forgotten": {diskEntry(1, "a") + diskEntry(0, "b") + ruleEntry("any", "luns = ['0=1']"), diskEntry(1, "a") + diskEntry(0, "b") + ruleEntry("any", "")},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newTenants(t, c.before)
			host := s.login(otherInitiator)
			s.write(c.after)
			s.expectSwapRefused("--dry-run")
			s.expectSwapRefused()
			s.Signal(syscall.SIGHUP)
			rig.Eventually(t, "SIGHUP is refused too", func() bool { return strings.Count(s.Log(), "reload refused") == 2 })
			if result := s.run("reload", "--force", "--dry-run"); result.Status != 0 || !strings.Contains(result.Stderr, "--force switches LUN 0") {
				t.Fatalf("a forced dry run: %+v", result)
			}
			expectLetter(t, host, 0, "a")

			if result := s.run("reload", "--force"); result.Status != 0 || !strings.Contains(result.Stderr, "--force switches LUN 0") {
				t.Fatalf("a forced reload: %+v", result)
			}
			expectLetter(t, host, 0, "b")
			s.reload()
			s.write(c.before)
			s.expectSwapRefused() // --force applied to that one reload only.
			logOut(host)
			s.awaitNoSession()
			s.reload()
		})
	}
}

func TestASwapThatAlsoDemandsCHAPIsRefused(t *testing.T) {
	t.Parallel()
	s := newTenants(t, diskEntry(0, "a"))
	s.login(otherInitiator)
	s.write(diskEntry(0, "b") + ruleEntry("any", "user = 'u'\nsecret = 'a-secret-of-length'"))
	s.expectSwapRefused()
}

func TestARemovedLUNStaysGuardedUntilTheHostLogsOut(t *testing.T) {
	t.Parallel()
	const other = "[[target.disk]]\nlun = 5\npath = 'memory:1M'\n"
	s := newTenants(t, other+diskEntry(0, "a"))
	host := s.login(otherInitiator)
	for _, body := range []string{other, other + diskEntry(0, "a"), other, other + diskEntry(1, "b")} {
		s.write(body)
		s.reload()
	}
	s.write(other + diskEntry(0, "b"))
	s.expectSwapRefused()

	host.Conn.Close()
	s.awaitNoSession()
	again := rig.Connect(t, s.address)
	again.ISID = host.ISID
	again.Login(otherInitiator, rig.TargetName)
	s.expectSwapRefused()
	logOut(again)
	s.awaitNoSession()
	s.login(otherInitiator)
	s.reload()
}

func TestADiskThatIsMissingIsGuardedIfItWasEverServed(t *testing.T) {
	t.Parallel()
	s := newTenants(t, diskEntry(0, "a")+diskEntry(1, "typo"))
	rig.Check(t, os.Rename(s.path("a.img"), s.path("away")))
	s.Restart()
	host := s.login(otherInitiator)
	s.write(diskEntry(0, "b"))
	s.expectSwapRefused()
	s.write(diskEntry(0, "a") + diskEntry(1, "b"))
	s.reload()
	expectLetter(t, host, 1, "b")
}

// A file that is missing now would be served when it appears, with no reload to refuse.
func TestASwapToAMissingFileIsRefused(t *testing.T) {
	t.Parallel()
	s := newTenants(t, diskEntry(0, "a"))
	rig.Check(t, os.Remove(s.path("b.img")))
	s.login(otherInitiator)
	s.write(diskEntry(0, "b"))
	s.expectSwapRefused()
	s.write(diskEntry(0, "b") + "create = true\nsize = '1M'\n")
	s.expectSwapRefused()
	if _, err := os.Stat(s.path("b.img")); err == nil {
		t.Error("the refused reload has left a file")
	}
}

func TestAFileThatIsCreatedAnewIsAnotherDisk(t *testing.T) {
	t.Parallel()
	other, created := diskEntry(1, "b"), diskEntry(0, "a")+"create = true\nsize = '1M'\n"
	s := newTenants(t, other+created)
	host := s.login(otherInitiator)
	s.write(other)
	s.reload()
	rig.Check(t, os.Rename(s.path("a.img"), s.path("away")))
	s.write(other + created)
	for _, args := range [][]string{{"reload", "--dry-run"}, {"reload"}} {
		if result := s.run(args...); result.Status != 1 || !strings.Contains(result.Stderr, "--force") {
			t.Fatalf("%q: %+v", args, result)
		}
	}
	rig.Check(t, os.Link(s.path("away"), s.path("a.img"))) // This fails if the refused reload has left its file.
	s.reload()
	expectLetter(t, host, 0, "a")
}

func TestHarmlessChangesNeedNoForce(t *testing.T) {
	t.Parallel()
	own := ruleEntry(otherInitiator, "luns = ['0=0']")
	s := newTenants(t, diskEntry(0, "a")+diskEntry(1, "b")+own+ruleEntry(rig.InitiatorName, "luns = ['0=1']"))
	rig.Check(t, os.Symlink("a.img", s.path("link.img")))
	host := s.login(otherInitiator)
	for _, body := range []string{
		diskEntry(0, "a") + diskEntry(1, "b") + own + ruleEntry(rig.InitiatorName, "luns = ['0=0']"),
		diskEntry(7, "link") + diskEntry(0, "b") + ruleEntry(otherInitiator, "luns = ['0=7']"),
		diskEntry(0, "a") + "read_only = true\n" + diskEntry(1, "b"),
	} {
		s.write(body)
		s.reload()
		expectLetter(t, host, 0, "a")
	}
}

type reloadOutcome struct {
	Applied           bool
	DryRun            bool `json:"dry_run"`
	Changes, Warnings []string
	Error             string
}

func (s *site) reloadJSON(status int, args ...string) (outcome reloadOutcome) {
	s.t.Helper()
	result := s.run(append([]string{"reload", "--json"}, args...)...)
	if err := json.Unmarshal([]byte(result.Stdout), &outcome); err != nil || result.Status != status || outcome.Changes == nil || outcome.Warnings == nil {
		s.t.Fatalf("%v: %+v", err, result)
	}
	slices.Sort(outcome.Changes)
	return outcome
}

// files returns the size of everything in the site's folder, its state included.
func (s *site) files() map[string]int64 {
	sizes := map[string]int64{}
	rig.Check(s.t, filepath.Walk(s.dir, func(path string, info fs.FileInfo, err error) error {
		if err == nil && !info.IsDir() {
			sizes[path] = info.Size()
		}
		return err
	}))
	return sizes
}

func TestDryRunSaysWhatTheReloadDoesAndChangesNothing(t *testing.T) {
	t.Parallel()
	s := newTenants(t, diskEntry(0, "a")+"[[target.disk]]\nlun = 9\npath = 'memory:1M'\n")
	host := s.login(otherInitiator)
	s.write(diskEntry(0, "a") + "size = '2M'\n" + diskEntry(1, "b") + diskEntry(2, "new") + "size = '1M'\ncreate = true\n" + diskEntry(3, "absent") +
		ruleEntry(rig.InitiatorName, "") + fmt.Sprintf("[[portal]]\nlisten = %q\n", rig.FreeAddress(t)))
	files, disks := s.files(), s.status().Disks
	dry := s.reloadJSON(0, "--dry-run")
	if !reflect.DeepEqual(s.files(), files) || !reflect.DeepEqual(s.status().Disks, disks) || len(host.Attentions(0)) != 0 {
		t.Errorf("the dry run has changed something: %v, was %v", s.files(), files)
	}
	done := s.reloadJSON(0)
	if !dry.DryRun || dry.Applied || done.DryRun || !done.Applied || len(done.Changes) != 8 || len(done.Warnings) != 1 ||
		!slices.Equal(dry.Changes, done.Changes) || !slices.Equal(dry.Warnings, done.Warnings) {
		t.Errorf("the dry run said\n%+v\nand the reload\n%+v", dry, done)
	}

	for body, want := range map[string]string{
		diskEntry(0, "a") + "size = '1M'\n":                        "allow_shrink",
		diskEntry(0, "no/folder") + "size = '1M'\ncreate = true\n": "folder",
		"typo = 1\n": "unknown key",
	} {
		s.write(body)
		if refused := s.reloadJSON(1, "--dry-run"); refused.Applied || !strings.Contains(refused.Error, want) {
			t.Errorf("%q: %+v", body, refused)
		}
	}
	s.expectHTTP("/metrics", 200, "iser_target_last_reload_successful 1")
}

func TestReadOnlyAccessFollowsTheFile(t *testing.T) {
	t.Parallel()
	disks := diskEntry(0, "a") + diskEntry(1, "b")
	s := newTenants(t, disks+ruleEntry("any", ""))
	host, was := s.login(otherInitiator), [2]bool{}
	for _, step := range []struct {
		rule      string
		protected [2]bool
	}{{"read_only = true", [2]bool{true, true}}, {"read_only_luns = [1]", [2]bool{false, true}}, {"", [2]bool{}}} {
		s.write(disks + ruleEntry("any", step.rule))
		s.reload()
		for lun, want := range step.protected {
			announced := slices.Contains(host.Attentions(uint16(lun)), scsi.CodeModeParametersChanged)
			shown := host.Do(uint16(lun), scsi.ModeSense6(scsi.ModeAllPages, 4), 4, nil).Data[2]&0x80 != 0
			refused := host.Do(uint16(lun), scsi.Write(1, 1, false), 0, make([]byte, 512)).Sense.Key == scsi.KeyDataProtect
			if announced != (want != was[lun]) || shown != want || refused != want {
				t.Errorf("%q, LUN %d: announced %t, shown %t, refused %t", step.rule, lun, announced, shown, refused)
			}
		}
		was = step.protected
	}
}

func TestMistakesInRulesAreBlamedOnTheirKeys(t *testing.T) {
	t.Parallel()
	const chap, mutual = "user = 'u'\nsecret = 'secret-one'\n", "mutual_user = 't'\nmutual_secret = 'secret-two'\n"
	for rule, want := range map[string]string{
		"luns = ['5=0']\nread_only_luns = [0]":           "target.allow.read_only_luns: the rule shows no LUN 0",
		"read_only_luns = ['x']":                         "target.allow.read_only_luns: \"x\" is not a LUN",
		"previous_secret = 'secret-old'":                 "target.allow.user: is missing",
		chap + "previous_secret_file = 'absent'":         "target.allow.previous_secret_file: ",
		chap + mutual + "previous_mutual_secret = 'old'": "target.allow.previous_mutual_secret: the target picks",
		chap + mutual + "previous_secret = 'secret-two'": "target.allow.previous_secret: mutual CHAP is unsafe",
	} {
		s := newSite(t, diskEntry(0, "a")+ruleEntry("any", rule))
		if result := rig.Try(t, rig.Command(t, "iser-target", "check", s.file)); result.Status != 1 || !strings.Contains(result.Stderr, want) {
			t.Errorf("%q: %+v", rule, result)
		}
	}
}
