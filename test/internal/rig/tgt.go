package rig

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
)

// TGT is the target tgt, on TCP. It serves one file as LUN 1 of TargetName, to anybody.
type TGT struct {
	*Process
	Address, URL string

	socket string
}

// ServeTGT starts a tgt that shares nothing with any other.
func ServeTGT(t testing.TB, file string) *TGT {
	t.Helper()
	guest.NeedRoot(t)
	// The path of a socket is limited to 108 bytes, which the name of a test can use up.
	dir, err := os.MkdirTemp("", "tgt") //nolint:usetesting // See above.
	Check(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })

	g := &TGT{Address: FreeAddress(t), socket: "TGT_IPC_SOCKET=" + filepath.Join(dir, "socket")}
	g.URL = "iscsi://" + g.Address + "/" + TargetName + "/1"
	daemon := Command(t, "tgtd", "-f", "--iscsi", "portal="+g.Address)
	daemon.Env = append(daemon.Env, g.socket)
	g.Process = Start(t, daemon)
	Eventually(t, "tgtd listens", func() bool { return g.try("--op", "show", "--mode", "sys").Status == 0 })
	g.Admin("--op", "new", "--mode", "target", "--tid", "1", "-T", TargetName)
	g.Admin("--op", "new", "--mode", "logicalunit", "--tid", "1", "--lun", "1", "-b", file)
	g.Admin("--op", "bind", "--mode", "target", "--tid", "1", "-I", "ALL")
	return g
}

// Admin runs tgtadm for the iSCSI driver. The target's number is 1.
func (g *TGT) Admin(args ...string) {
	g.t.Helper()
	if result := g.try(args...); result.Status != 0 {
		g.t.Fatalf("tgtadm %q: %s", args, result.Stderr)
	}
}

func (g *TGT) try(args ...string) Result {
	g.t.Helper()
	cmd := Command(g.t, "tgtadm", append([]string{"--lld", "iscsi"}, args...)...)
	cmd.Env = append(cmd.Env, g.socket)
	return Try(g.t, cmd)
}

// Configure adds the targets of a targets.conf, with tgt's own tool.
func (g *TGT) Configure(file string) {
	g.t.Helper()
	cmd := Command(g.t, "tgt-admin", "--execute", "--conf", file)
	cmd.Env = append(cmd.Env, g.socket)
	if result := Try(g.t, cmd); result.Status != 0 {
		g.t.Fatalf("tgt-admin: %s%s", result.Stdout, result.Stderr)
	}
}
