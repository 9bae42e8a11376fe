//go:build !ceph

package rbd

import (
	"strings"
	"testing"
)

func TestWithoutTheTagOpenSaysHowToGetIt(t *testing.T) {
	if _, err := Open("pool/image", Options{}); err == nil || !strings.Contains(err.Error(), "-tags ceph") {
		t.Error(err)
	}
}
