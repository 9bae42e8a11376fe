package rbd

import (
	"strings"
	"testing"
)

func TestBadNames(t *testing.T) {
	for _, spec := range []string{"", "image", "pool/", "/image", "a/b/c/d", "pool/image@snapshot", "pool/a\x00b"} {
		if _, err := Open(spec, Options{}); err == nil || !strings.Contains(err.Error(), "write pool/image") {
			t.Errorf("%q: %v", spec, err)
		}
	}
}
