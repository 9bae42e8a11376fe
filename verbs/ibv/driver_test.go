package ibv

import "testing"

func TestOnlyDriversThatWereReadUseTheExtendedQueue(t *testing.T) {
	for library, want := range map[string]struct {
		name     string
		extended bool
	}{
		"/usr/lib/x86_64-linux-gnu/libibverbs/libmlx5-rdmav34.so": {"mlx5", true},
		"/lib64/libmlx4.so.1":                         {"mlx4", true},
		"libirdma-rdmav59.so":                         {"irdma", false},
		"/usr/lib64/libibverbs/libbnxt_re-rdmav34.so": {"bnxt_re", false},
		"/usr/lib64/libhns.so.1":                      {"hns", false},
		"/usr/lib64/libibverbs/libionic-rdmav59.so":   {"ionic", false},
		"/usr/local/bin/iser-init":                    {"", false},
	} {
		if name := driverName(library); name != want.name || hasSoundExtendedCQ(name) != want.extended {
			t.Errorf("%s: got %q and %v, want %+v", library, name, hasSoundExtendedCQ(name), want)
		}
	}
}

func TestRDMACoreVersion(t *testing.T) {
	for library, want := range map[string]string{"/lib/libibverbs.so.1.14.44.0": "44.0", "libibverbs.so.1.15.59.1": "59.1", "iser-init": ""} {
		if got := rdmaCoreVersion(library); got != want {
			t.Errorf("%s: got %q, want %q", library, got, want)
		}
	}
}
