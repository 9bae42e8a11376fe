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

// Result is a verdict, and unless the test passed, what it logged.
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

var listed = regexp.MustCompile(`(?m)^ALL\.([^.\n]+)\.(.+)$`)

// Suites returns the names of the tests of each suite.
func Suites(t *testing.T) map[string][]string {
	t.Helper()
	suites := map[string][]string{}
	for _, match := range listed.FindAllStringSubmatch(rig.Run(t, "iscsi-test-cu", "--list"), -1) {
		suites[match[1]] = append(suites[match[1]], match[2])
	}
	return suites
}

// Run runs the named suites, or else all, on a blank disk. The URL
// serves as both paths of the multipath tests.
func Run(t *testing.T, url string, only ...string) Report {
	t.Helper()
	report, suites := Report{}, Suites(t)
	if len(only) == 0 {
		// One of its tests zeroes 256 blocks and then expects 257, so it needs the disk while that is blank.
		const first = "MultipathIO"
		only = append([]string{first}, slices.DeleteFunc(slices.Sorted(maps.Keys(suites)), func(name string) bool { return name == first })...)
	}
	for _, suite := range only { // a process each, so that a crash hides little
		for _, name := range suites[suite] {
			report[suite+"."+name] = Result{Failed, "it never ended"}
		}
		result := rig.Try(t, rig.Command(t, "stdbuf", "-o0", "iscsi-test-cu", "--dataloss", "-V", "-t", "ALL."+suite, url, url))
		report.read(suite, result.Stdout)
	}
	return report
}

func (r Report) read(suite, output string) {
	for _, test := range strings.Split(output, "\n  Test: ")[1:] {
		name, text, _ := strings.Cut(test, " ...")
		text = "\n" + text // the verdict starts a line, or follows the name
		switch log, _, passed := strings.Cut(text, "\npassed"); {
		case strings.Contains(log, "\nFAILED"):
			r[suite+"."+name] = Result{Failed, text}
		case !passed:
		case strings.TrimSpace(log) == "" || strings.Contains(log, "[SKIPPED]"):
			r[suite+"."+name] = Result{Skipped, log}
		default:
			r[suite+"."+name] = Result{Passed, ""}
		}
	}
}
