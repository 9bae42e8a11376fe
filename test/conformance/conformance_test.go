package conformance

import (
	"regexp"
	"slices"
	"testing"

	"github.com/goiser/goiser/test/internal/rig"
)

// docs/scsi.md gives the reason for each of these.
var (
	faulty  = regexp.MustCompile(`^(GetLBAStatus.UnmapSingle|iSCSITMF.LUNResetSimpleAsync)$`)
	skipped = regexp.MustCompile(`^(NoMedia|PreventAllow|StartStopUnit|Sanitize|WriteAtomic16|ReadOnly)\.|` +
		`^(Read6.BeyondEol|WriteSame1[06].ZeroBlocks)$`)
)

func TestSuite(t *testing.T) {
	t.Parallel()
	const needed = 192
	report := Run(t, rig.ServeProcess(t, "--listen", "127.0.0.1:0", rig.File(t, 1<<30)).URL("iscsi"))
	for name, result := range report {
		if result.Verdict != Passed && !faulty.MatchString(name) && (result.Verdict != Skipped || !skipped.MatchString(name)) {
			t.Errorf("%s %s:\n%s", name, result.Verdict, result.Log)
		}
	}
	passed := len(report.With(Passed))
	t.Logf("of %d tests %d pass, %d skip themselves, and these fail: %v", len(report), passed, len(report.With(Skipped)), report.With(Failed))
	if passed < needed {
		t.Errorf("fewer than %d pass", needed)
	}
}

// These two skip themselves on a large disk that can be written.
func TestSmallReadOnlyDisk(t *testing.T) {
	t.Parallel()
	url := rig.ServeProcess(t, "--listen", "127.0.0.1:0", "--read-only", rig.File(t, 64<<20)).URL("iscsi")
	for name, result := range Run(t, url, "ReadOnly", "Read6") {
		if result.Verdict != Passed {
			t.Errorf("%s %s:\n%s", name, result.Verdict, result.Log)
		}
	}
}

func TestOnlyWorkCountsAsAPass(t *testing.T) {
	report := Report{}
	report.read("S", "Suite: S\n  Test: Works ...\n    [OK]\npassed\n  Test: Idle ...passed\n  Test: Skips ...    [SKIPPED] no\npassed"+
		"\n  Test: Fails ...\nFAILED\n    1. a.c\n  Test: Dies ...\n    Send")
	if len(report) != 4 || !slices.Equal(report.With(Passed), []string{"S.Works"}) || !slices.Equal(report.With(Failed), []string{"S.Fails"}) {
		t.Errorf("%v", report)
	}
}
