package guest

import (
	"regexp"
	"testing"
)

func TestJudge(t *testing.T) {
	const (
		pass   = "=== RUN   TestA\n--- PASS: TestA (0.00s)\n"
		skip   = "    --- SKIP: TestA/b (0.00s)\n"
		excuse = "    a_test.go:1: " + otherDevice + ": "
	)
	for _, c := range []struct {
		name, output string
		maySkip      *regexp.Regexp
		accepted     bool
	}{
		{"a pass", pass, nil, true},
		{"no tests", "testing: warning: no tests to run\nPASS\n", nil, false},
		{"a skip", pass + skip, nil, false},
		{"a skip for the other device", excuse + "TestA/b\n" + pass + skip, nil, true},
		{"another test's excuse", excuse + "TestA/c\n" + pass + skip, nil, false},
		{"an expected skip", pass + skip, regexp.MustCompile("/b$"), true},
		{"another expected skip", pass + skip, regexp.MustCompile("/c$"), false},
	} {
		if err := judge(c.output, c.maySkip); (err == nil) != c.accepted {
			t.Errorf("%s: got %v, want accepted = %v", c.name, err, c.accepted)
		}
	}
}
