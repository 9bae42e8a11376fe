package transfer

import (
	"testing"

	"github.com/goiser/goiser/initiator"
)

func TestIsBlank(t *testing.T) {
	const size = 8 << 40
	disk := newSpy(t, size)
	url := alone(t, disk).url
	blank := func() bool {
		blank, err := IsBlank(t.Context(), url, initiator.Options{InitiatorName: "iqn.2026-01.test.lab:reader"})
		must(t, err)
		return blank
	}
	equal(t, "a new disk is blank", blank(), true)
	equal(t, "bytes read of it", disk.read.Load(), 0)
	disk.put(t, make([]byte, cellSize), 0)
	equal(t, "a disk with written zeros is blank", blank(), true)
	disk.put(t, []byte{1}, size-1)
	equal(t, "a disk whose last byte is set is blank", blank(), false)
}
