package ublk

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestOnlyARefusalInAPIDNamespaceIsBlamedOnIt(t *testing.T) {
	for _, c := range []struct {
		err            error
		inside, blamed bool
	}{{unix.EINVAL, true, true}, {unix.EINVAL, false, false}, {unix.EBUSY, true, false}, {nil, true, false}} {
		got := explainStart(c.err, c.inside)
		if !errors.Is(got, c.err) || strings.Contains(fmt.Sprint(got), "PID namespace") != c.blamed {
			t.Errorf("%v, in a namespace %t: got %v", c.err, c.inside, got)
		}
	}
}
