package rig

import (
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
)

// Gotgt is the target gotgt. It serves one file as LUN 0 of TargetName, to one session at a time.
// Since it listens on every address, it has a network namespace of its own.
type Gotgt struct {
	*Process
	URL string
	// Inside is the words to put before a command, to run it where URL leads to gotgt.
	Inside []string
}

// ServeGotgt builds and starts gotgt.
func ServeGotgt(t testing.TB, file string) *Gotgt {
	t.Helper()
	guest.NeedRoot(t)
	guest.Need(t, "ip", "nsenter", "ss")
	program := filepath.Join(t.TempDir(), "gotgtd")
	Run(t, "go", "build", "-C", guest.Root(t), "-buildvcs=false", "-o", program, "./test/internal/gotgtd")
	cmd := Command(t, "sh", "-c", `ip link set lo up && exec "$@"`, "sh", program, TargetName, file)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}

	g := &Gotgt{Process: Start(t, cmd), URL: "iscsi://127.0.0.1/" + TargetName + "/0"}
	g.Inside = []string{"nsenter", "--net", "--target", strconv.Itoa(g.PID())}
	Eventually(t, "gotgt listens", func() bool { return Run(t, g.Inside[0], append(g.Inside[1:], "ss", "-Hlt")...) != "" })
	return g
}
