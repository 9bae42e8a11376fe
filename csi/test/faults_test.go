package test

import (
	"bytes"
	"cmp"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/goiser/goiser/initiator/attach"
)

// relay carries a node's connections to the target, and holds back one write and all that follows it.
type relay struct {
	address        string
	held, released chan struct{}
	delivered      chan struct{}
}

func startRelay(t *testing.T, portal string, write []byte) *relay {
	listener, err := net.Listen("tcp", freeAddress(t))
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	r := &relay{listener.Addr().String(), make(chan struct{}), make(chan struct{}), make(chan struct{})}
	hold, deliver := sync.OnceFunc(func() { close(r.held) }), sync.OnceFunc(func() { close(r.delivered) })
	carry := func(node net.Conn) {
		defer node.Close()
		target, err := net.Dial("tcp", portal)
		if err != nil {
			return
		}
		defer target.Close()
		go func() { _, _ = io.Copy(node, target); _ = node.Close() }()
		for buffer := make([]byte, mib); err == nil; {
			var n int
			n, err = node.Read(buffer)
			isWrite := bytes.Contains(buffer[:n], write[:64])
			if isWrite {
				hold()
				<-r.released
			}
			_, _ = target.Write(buffer[:n])
			if isWrite {
				deliver()
			}
		}
	}
	go func() {
		for node, err := listener.Accept(); err == nil; node, err = listener.Accept() {
			go carry(node)
		}
	}()
	return r
}

// The frozen node has one write on the wire and makes another when it thaws.
func TestAFrozenNodeCannotWriteAfterItsVolumeHasMoved(t *testing.T) {
	c := newCluster(t)
	frozen, next := startNode(t, "a", "loop"), startNode(t, "b", "loop")
	link := startRelay(t, c.target.portal, dataOf(1))
	class := []string{"transport=iscsi", "failAfter=3s", "portals=" + link.address}
	// Its other volume keeps the node's logins to the target working.
	v, kept := c.claim("moved", raw, class...).use(frozen), c.claim("kept", raw).use(frozen)
	late := make(chan error, 1)
	go func() { late <- v.write(frozen, "pod", 1) }()
	<-link.held
	devices := frozen.devices()
	for _, device := range devices {
		must(t, syscall.Kill(device.PID, syscall.SIGSTOP))
	}

	must(t, v.unexport(frozen.id))
	moved := c.claim(v.name, raw).use(next)
	must(t, moved.write(next, "pod", 2))
	close(link.released)
	<-link.delivered
	for _, device := range devices {
		must(t, syscall.Kill(device.PID, syscall.SIGCONT))
	}
	if <-late == nil || v.write(frozen, "pod", 3) == nil {
		t.Error("the frozen node's write has succeeded")
	}
	moved.holds(next, "pod", 2)
	must(t, kept.write(frozen, "pod", 4))

	// The old device stays dead when the volume comes back, and is replaced once its pod has gone.
	moved.leave(next)
	must(t, v.export(frozen.id))
	if v.write(frozen, "pod", 5) == nil {
		t.Error("the old device writes again")
	}
	refused(t, v.stage(frozen), codes.FailedPrecondition, "in use")
	must(t, v.unpublish(frozen, "pod"))
	v.use(frozen).holds(frozen, "pod", 2)
}

// The kubelet of a node that was cut off does not know that the volume has been away, so it does not stage it again.
func TestTheNextPodGetsAVolumeThatHasBeenAway(t *testing.T) {
	c := newCluster(t)
	a, b := startNode(t, "a", "loop"), startNode(t, "b", "loop")
	for _, kind := range []string{raw, "ext4"} {
		v := c.claim(kind, kind, "failAfter=1s").use(a)
		must(t, cmp.Or(v.write(a, "pod", 1), v.unexport(a.id)))
		must(t, v.use(b).write(b, "pod", 2))
		v.leave(b)
		must(t, v.export(a.id))
		refused(t, v.publish(a, "next"), codes.FailedPrecondition, "in use")
		must(t, cmp.Or(v.unpublish(a, "pod"), v.publish(a, "next")))
		v.holds(a, "next", 2)
		must(t, cmp.Or(v.unpublish(a, "next"), v.unstage(a)))
	}
	a.checkEmpty()
}

func TestOnLoopTheNextPodGetsANewDevice(t *testing.T) {
	c := newCluster(t)
	n := startNode(t, "a", "loop")
	v := c.claim("v", "ext4").use(n)
	must(t, v.write(n, "pod", 1))
	n.killPod()
	n.start()
	eventually(t, "the device is an orphan", func() bool { return n.devices()[0].State == attach.Orphan })
	if v.write(n, "pod", 2) == nil {
		t.Error("a write has succeeded with no server")
	}
	refused(t, v.publish(n, "next"), codes.FailedPrecondition, "delete the pods")
	must(t, cmp.Or(v.unpublish(n, "pod"), v.publish(n, "next")))
	v.holds(n, "next", 1)
}

// A mkfs that dies has left data and no filesystem.
func TestAnInterruptedFormatIsRepeated(t *testing.T) {
	c := newCluster(t)
	bin := t.TempDir()
	must(t, os.WriteFile(bin+"/mkfs.ext4", []byte(`#!/bin/bash
		echo unfinished | dd of="${!#}" bs=4k seek=9 conv=fsync; rm "$0"; kill -9 $PPID`), 0o700))
	t.Setenv("PATH", bin+":"+os.Getenv("PATH"))
	n := startNode(t, "a", "loop")
	v := c.claim("v", "ext4")
	must(t, cmp.Or(v.create(), v.export(n.id)))
	refused(t, v.stage(n), codes.Unavailable, "")
	n.killPod()
	n.start()
	must(t, v.use(n).write(n, "pod", 1))
}

// After a code such as Internal the kubelet would never unstage the volume, and its device would stay for good.
func TestAStagingThatStopsHalfwayAsksToBeUndone(t *testing.T) {
	c := newCluster(t)
	bin := t.TempDir()
	failing := map[string]string{"ext4": "mkfs.ext4", "xfs": "xfs_growfs"}
	for _, program := range failing {
		must(t, os.WriteFile(bin+"/"+program, []byte("#!/bin/sh\nexit 1\n"), 0o700))
	}
	t.Setenv("PATH", bin+":"+os.Getenv("PATH"))
	n := startNode(t, "a", "loop")
	for kind, program := range failing {
		v := c.claim(kind, kind)
		must(t, cmp.Or(v.create(), v.export(n.id)))
		refused(t, v.stage(n), codes.Unavailable, program)
		must(t, v.unstage(n))
		n.checkEmpty()
	}
}

// Each call is cut short by the death of a process, and then repeated until it succeeds.
func TestEveryCallCanBeRepeatedAfterACrash(t *testing.T) {
	c := newCluster(t)
	n := startNode(t, "a", "loop")
	random := rand.New(rand.NewPCG(1, 2))
	// The crash comes within the time that the same call took in the first round, which has none.
	took := map[int]time.Duration{}
	for round := range 7 {
		step := 0
		do := func(victim *process, call func() error) {
			t.Helper()
			step++
			if round == 0 {
				start := time.Now()
				must(t, call())
				took[step] = time.Since(start)
				return
			}
			if victim == c.controller && round%2 == 0 {
				victim = c.target.process
			}
			var first sync.WaitGroup
			first.Go(func() { _ = call() }) // It may be answered before the crash, or not.
			time.Sleep(time.Duration(random.Float64() * float64(took[step])))
			victim.kill()
			victim.start()
			first.Wait()
			c.target.await()
			eventually(t, "the call succeeds", func() bool {
				err := call()
				if err != nil {
					t.Logf("round %d, step %d: %v", round, step, err)
					time.Sleep(100 * time.Millisecond)
				}
				return err == nil
			})
		}
		kind := []string{"ext4", "xfs", raw}[round%3]
		v, clone := c.claim("v", kind), c.claim("clone", kind).fromVolume("v")
		var snapshot string
		for i, each := range []*claim{v, clone} {
			do(c.controller, each.create)
			do(c.controller, func() error { return each.export(n.id) })
			do(n.process, func() error { return each.stage(n) })
			do(n.process, func() error { return each.publish(n, "pod") })
			if i == 0 {
				must(t, v.write(n, "pod", byte(round)))
				do(c.controller, func() (err error) { snapshot, err = v.snapshot("s"); return err })
			}
			each.holds(n, "pod", byte(round))
			do(n.process, func() error { return each.unpublish(n, "pod") })
			do(n.process, func() error { return each.unstage(n) })
			do(c.controller, func() error { return each.unexport(n.id) })
		}
		do(c.controller, func() error { return c.deleteSnapshot(snapshot) })
		do(c.controller, v.delete)
		do(c.controller, clone.delete)
		n.checkEmpty()
		c.target.checkEmpty()
	}
}
