// Package test holds the end-to-end tests: both ends against each other, and each against other
// people's. Tests that use eachTransport run twice: on the host, and in the guest for iser://.
package test

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	kib   = 1 << 10
	mib   = 1 << 20
	block = 512

	alice = "iqn.2026-01.test.lab:alice"
	bob   = "iqn.2026-01.test.lab:bob"
)

// transport is a URL's scheme.
type transport = string

const (
	tcp     transport = "iscsi"
	builtin transport = "iser+tcp"
	device  transport = "iser"
)

func onSIW() bool { return os.Getenv("LAB_RDMA") == string(guest.SIW) && guest.Here() }

// scaled picks an amount of work: the guest's processor is emulated.
func scaled(onHost, emulated int) int {
	if guest.Here() {
		return emulated
	}
	return onHost
}

func eachTransport(t *testing.T, test func(*testing.T, transport)) {
	transports := []transport{tcp, builtin}
	if guest.Here() {
		transports = []transport{device}
	}
	for _, over := range transports {
		t.Run(over, func(t *testing.T) { test(t, over) })
	}
}

// eachTCPTransport is for tests that put a proxy in between.
func eachTCPTransport(t *testing.T, test func(*testing.T, transport)) {
	for _, over := range []transport{tcp, builtin} {
		t.Run(over, func(t *testing.T) { test(t, over) })
	}
}

var guestPorts atomic.Uint32

// freeAddress returns a host:port that a transport can listen on, again and again.
func freeAddress(t *testing.T, over transport) string {
	if over != device {
		return rig.FreeAddress(t)
	}
	addr, _ := guest.Inside(t)
	return netip.AddrPortFrom(addr, uint16(4000+guestPorts.Add(1))).String()
}

// serve starts our target for a transport, open to anybody unless it has rules.
func serve(t *testing.T, over transport, config target.Config) *rig.Server {
	t.Helper()
	config.Portals = []target.Portal{{Address: freeAddress(t, over)}}
	if over == device {
		config.Portals[0].Transports = []target.Transport{target.ISER}
	}
	for i := range config.Targets {
		if config.Targets[i].Access == nil {
			config.Targets[i].Access = []target.Rule{{}}
		}
	}
	return rig.Serve(t, config)
}

func urlOf(over transport, address string, lun int) string {
	return fmt.Sprintf("%s://%s/%s/%d", over, address, rig.TargetName, lun)
}

func login(t *testing.T, server *rig.Server, name string, items ...string) *rig.Peer {
	t.Helper()
	peer := rig.Connect(t, server.Address)
	peer.Login(name, rig.TargetName, items...)
	return peer
}

// contents returns n bytes of a disk or a backend.
func contents(t *testing.T, from io.ReaderAt, offset int64, n int) []byte {
	t.Helper()
	data := make([]byte, n)
	_, err := from.ReadAt(data, offset)
	rig.Check(t, err)
	return data
}

// put writes at the start of a disk or a backend.
func put(t *testing.T, to io.WriterAt, data []byte) {
	t.Helper()
	_, err := to.WriteAt(data, 0)
	rig.Check(t, err)
}

// roundTrip copies a file to a disk and back with iser-init, run through a wrapper if there is one.
func roundTrip(t *testing.T, url, backing string, wrapper ...string) {
	t.Helper()
	sent := rig.Random(uint64(crc32.ChecksumIEEE([]byte(url))), 5*mib+block)
	rig.Check(t, os.WriteFile(backing+".sent", sent, 0o600))
	copyArgs := slices.Concat(wrapper, []string{rig.Programs(t) + "/iser-init", "copy", "--initiator-name", rig.InitiatorName})
	for _, args := range [][]string{
		{backing + ".sent", url},
		{"--length", fmt.Sprint(len(sent)), url, backing + ".received"},
	} {
		rig.Run(t, copyArgs[0], append(copyArgs[1:], args...)...)
	}
	stored, err := os.Open(backing)
	rig.Check(t, err)
	defer stored.Close()
	rig.Same(t, "the target's file", contents(t, stored, 0, len(sent)), sent)
	received, err := os.ReadFile(backing + ".received")
	rig.Check(t, errors.Join(err, os.Remove(backing+".received")))
	rig.Same(t, "the copy", received, sent)
}

func reconnects(disk *initiator.Disk) int { return disk.Paths()[0].Reconnects }

// awaitReleased waits until a target has no connection and no buffer on loan.
func awaitReleased(t *testing.T, server *rig.Server) {
	t.Helper()
	rig.Eventually(t, "the target has let go of everything", func() bool {
		status := server.Status()
		return status.Connections == 0 && status.BuffersLent == 0 && len(status.Sessions) == 0
	})
}

func wantStatus(t *testing.T, what string, reply rig.Reply, want scsi.Status) {
	t.Helper()
	if reply.Status != want {
		t.Fatalf("%s: got %v (%v), want %v", what, reply.Status, reply.Sense, want)
	}
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("%q is missing from:\n%s", part, text)
		}
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func wantError(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got the error %v, want %v", got, want)
	}
}

// refusal runs a command that must fail with one line, and returns that.
func refusal(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	result := rig.Try(t, cmd)
	if result.Status != 1 || strings.Count(result.Stderr, "\n") != 1 {
		t.Fatalf("%s: got exit status %d, want 1 and one line:\n%s", cmd, result.Status, result.Stderr)
	}
	t.Log(strings.TrimSpace(result.Stderr))
	return result.Stderr
}

// allocated returns how many bytes of a backend take up space.
func allocated(t *testing.T, memory *backend.Memory) (total int64) {
	for offset := int64(0); offset < memory.Size(); {
		used, length, err := memory.Allocation(offset)
		rig.Check(t, err)
		offset += length
		if used {
			total += length
		}
	}
	return total
}
