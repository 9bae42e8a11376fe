//go:build !rdma || !cgo

package ibv

import (
	"errors"
	"strings"
	"testing"
)

func TestNotBuilt(t *testing.T) {
	_, err := New(Options{})
	if !errors.Is(err, ErrNotBuilt) || !strings.Contains(err.Error(), "-tags rdma") {
		t.Fatalf("got %v, want ErrNotBuilt with the remedy", err)
	}
}
