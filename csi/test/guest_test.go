package test

import (
	"cmp"
	"os"
	"os/exec"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
)

// runInGuest runs one test in the guest of test/guest/run, and fails unless that passes.
func runInGuest(t *testing.T, name string, environment ...string) {
	t.Helper()
	need(t, "qemu-system-x86_64")
	// The race detector would be too slow under emulation.
	binary := t.TempDir() + "/guest.test"
	shell(t, `go test -c -o "$1"`, binary)
	cmd := exec.CommandContext(t.Context(), "../../test/guest/run", "env", "GOISER_REQUIRE_PEERS=1", binary, "-test.v", "-test.run=^"+name+"$", "-test.timeout=15m")
	cmd.Env = append(append(cmd.Environ(), "LAB_TIMEOUT=1000"), environment...)
	output, err := cmd.CombinedOutput()
	t.Log("in the guest:\n| " + strings.ReplaceAll(string(output), "\n", "\n| "))
	if err != nil || !strings.Contains(string(output), "--- PASS: "+name) {
		t.Fatalf("%s did not pass in the guest: %v", name, err)
	}
}

func TestUblk(t *testing.T) {
	if !inGuest() {
		t.Parallel()
		runInGuest(t, t.Name())
		return
	}
	shell(t, "modprobe -a ublk_drv loop fuse xfs ext4")
	c := &cluster{t: t, target: startTarget(t, os.Getenv("LAB_IP")+":3260", freeAddress(t))}
	c.startController(c.target.dir + "/token")
	n, onLoop := startNode(t, "a", "ublk"), startNode(t, "b", "loop")

	// The guest's kernel cannot grow a ublk device, so that volume grows for the next pod.
	v, other := c.claim("v", "ext4", "transport=iser", "failAfter=20s").use(n), c.claim("other", "ext4").use(onLoop)
	must(t, cmp.Or(v.write(n, "pod", 1), other.expand(onLoop, 2*v.size)))
	refused(t, v.expand(n, 2*v.size), codes.FailedPrecondition, "next mount")
	must(t, cmp.Or(v.unpublish(n, "pod"), v.publish(n, "pod"), v.expand(n, 2*v.size)))
	if grown, online := v.capacity(n), other.capacity(onLoop); grown <= v.size || online <= v.size {
		t.Errorf("from %d bytes, the volume on ublk has grown to %d and the one on loop to %d", v.size, grown, online)
	}
	v.holds(n, "pod", 1)
	other.leave(onLoop)

	// A write waits for the next driver.
	written := make(chan error, 1)
	n.killPod()
	go func() { written <- v.write(n, "pod", 2) }()
	n.start()
	must(t, <-written)

	// If the volume has been taken away meanwhile, the write fails, and the pod can end.
	n.killPod()
	must(t, v.unexport(n.id))
	go func() { written <- v.write(n, "pod", 3) }()
	n.start()
	if <-written == nil {
		t.Error("a write has succeeded after the volume was unpublished")
	}
	v.leave(n)
	n.checkEmpty()
	v.use(onLoop).holds(onLoop, "pod", 2)
}
