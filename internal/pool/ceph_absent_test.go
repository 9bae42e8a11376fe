//go:build !ceph

package pool

import (
	"strings"
	"testing"

	"github.com/goiser/goiser/internal/config"
)

func TestWithoutTheTagACephPoolSaysHowToGetIt(t *testing.T) {
	if _, err := Open(config.Pool{Kind: config.RBD, Path: "disks"}); err == nil || !strings.Contains(err.Error(), "-tags ceph") {
		t.Error(err)
	}
}
