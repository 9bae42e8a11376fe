// Package conformance runs libiscsi's test suite, and counts what really ran:
// iscsi-test-cu prints "passed" for a test that skipped itself, too.
package conformance

import (
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/goiser/goiser/test/internal/rig"
)

// Verdict is how a test of the suite ended.
type Verdict string

// The verdicts.
const (
	Passed  Verdict = "passed"
	Skipped Verdict = "skipped"
	Failed  Verdict = "failed" // or never ended
)

// Result is a verdict, and what the test logged.
type Result struct {
	Verdict Verdict
	Log     string
}

// Report has the results by Suite.Test.
type Report map[string]Result

// With returns the sorted names of the tests that have a verdict.
func (r Report) With(v Verdict) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r)), func(name string) bool { return r[name].Verdict != v })
}

var (
	listed  = regexp.MustCompile(`(?m)^ALL\.([^.\n]+)\.(.+)$`)
	verdict = regexp.MustCompile(`(?m)^(passed|FAILED)`)
)

// Run runs the named suites, or else all, which destroys the disk's data. The URL serves as both
// paths of the multipath tests.
func Run(t *testing.T, url string, only ...string) Report {
	t.Helper()
	report := Report{}
	var suites []string
	for _, match := range listed.FindAllStringSubmatch(rig.Run(t, "iscsi-test-cu", "--list"), -1) {
		if len(only) > 0 && !slices.Contains(only, match[1]) {
			continue
		}
		suites = append(suites, match[1])
		report[match[1]+"."+match[2]] = Result{Failed, "it never ended"}
	}
	for _, suite := range slices.Compact(suites) { // a process each, so that a crash hides little
		result := rig.Try(t, rig.Command(t, "stdbuf", "-o0", "iscsi-test-cu", "--dataloss", "-V", "-t", "ALL."+suite, url, url))
		report.read(suite, result.Stdout)
	}
	return report
}

func (r Report) read(suite, output string) {
	for _, test := range strings.Split(output, "\n  Test: ")[1:] {
		name, text, _ := strings.Cut(test, " ...")
		end := verdict.FindStringIndex(text)
		if end == nil {
			continue
		}
		log := strings.TrimSpace(text[:end[0]])
		result := Result{Passed, log}
		switch {
		case text[end[0]:end[1]] == "FAILED":
			result = Result{Failed, text}
		case log == "" || strings.Contains(log, "[SKIPPED]"):
			result.Verdict = Skipped
		}
		r[suite+"."+name] = result
	}
}
