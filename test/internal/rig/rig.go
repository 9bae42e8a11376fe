// Package rig has what end-to-end tests are made of: our target in this process or its own, our
// programs, other people's targets, a faulty network, and an iSCSI peer that is driven PDU by PDU.
// Everything listens on the loopback network, and ends with the test.
package rig

import (
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// Timeout bounds every wait for something that must happen. Only a failing test reaches it.
const Timeout = time.Minute

// The names of the two ends, unless a test needs others.
const (
	TargetName    = "iqn.2026-01.test.lab:goiser"
	InitiatorName = "iqn.2026-01.test.lab:init"
)

// Eventually waits until the condition holds.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	deadline := time.Now().Add(Timeout)
	for pause := time.Millisecond; !condition(); pause = min(2*pause, 50*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited %v in vain: %s", Timeout, what)
		}
		time.Sleep(pause)
	}
}

// Check ends the test if there is an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// FreeAddress returns a loopback host:port for a server that cannot pick its port, or must get it
// back after a restart. The host is the caller's own, so that no other test takes the port meanwhile.
func FreeAddress(t testing.TB) string {
	t.Helper()
	listener, err := net.Listen("tcp", fmt.Sprintf("127.%d.%d.%d:0", 1+rand.N(250), rand.N(250), 1+rand.N(250)))
	Check(t, err)
	defer listener.Close()
	return listener.Addr().String()
}

// Random returns n bytes that depend only on the seed.
func Random(seed uint64, n int) []byte {
	var key [32]byte
	copy(key[:], fmt.Sprint(seed))
	data := make([]byte, n)
	_, _ = rand.NewChaCha8(key).Read(data) // It never fails.
	return data
}

// File returns the path of a new file that starts with content and is size bytes long.
func File(t testing.TB, size int64, content ...byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "disk.img")
	Check(t, os.WriteFile(path, content, 0o600))
	Check(t, os.Truncate(path, size))
	return path
}

// Same ends the test if got and want differ, and says where.
func Same(t testing.TB, what string, got, want []byte) {
	t.Helper()
	if string(got) == string(want) {
		return
	}
	i := 0
	for i < min(len(got), len(want)) && got[i] == want[i] {
		i++
	}
	t.Fatalf("%s: from byte %d got %.16x (%d bytes), want %.16x (%d bytes)", what, i, got[i:], len(got), want[i:], len(want))
}
