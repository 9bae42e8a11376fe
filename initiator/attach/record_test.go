package attach

import "testing"

func TestResumingKeepsEachISIDOnItsPath(t *testing.T) {
	const a, b, moved, renamed = "iscsi://a:3260/iqn.x/0", "iscsi://b:3260/iqn.x/0", "iser://c:3260/iqn.x/0", "iscsi://b:3260/iqn.y/0"
	stored := record{URLs: []string{a, b}}
	for _, c := range []struct {
		urls []string
		want bool
	}{
		{[]string{a, b}, true},
		{[]string{a, moved}, true},
		{[]string{a, b, renamed}, true},
		{[]string{a}, false},
		{[]string{b, a}, false},
		{[]string{moved, a, b}, false},
		{[]string{a, renamed}, false},
	} {
		if got := stored.keepsPaths(c.urls); got != c.want {
			t.Errorf("%q: got %t", c.urls, got)
		}
	}
}
