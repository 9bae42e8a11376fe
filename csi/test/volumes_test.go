package test

import (
	"cmp"
	"os"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
)

func TestAVolumeMovesAndIsCloned(t *testing.T) {
	c := newCluster(t)
	a, b := startNode(t, "a", "loop"), startNode(t, "b", "loop")
	for kind, class := range map[string][]string{
		"ext4": nil,
		"xfs":  {"transport=iscsi", "blockSize=4k"},
		raw:    {"portals=" + c.target.portal + ", iscsi://" + c.target.portal, "iops=50000"},
	} {
		v := c.claim(kind, kind, class...).use(a)
		must(t, cmp.Or(v.write(a, "pod", 1), v.publish(a, "reader")))
		v.holds(a, "reader", 1)
		if v.write(a, "reader", 9) == nil {
			t.Fatalf("a read-only %s volume takes writes", kind)
		}
		snapshot, err := v.snapshot("of-" + kind)
		must(t, cmp.Or(err, v.write(a, "pod", 2)))

		// A clone is mounted beside its source, and outlives it.
		restored, cloned := c.claim("restored", kind, class...).fromSnapshot(snapshot).use(a), c.claim("cloned", kind, class...).fromVolume(v.name).use(b)
		refused(t, v.export(b.id), codes.FailedPrecondition, "still published")
		refused(t, v.unstage(a), codes.FailedPrecondition, "in use")
		must(t, v.unpublish(a, "reader"))
		v.leave(a)
		v.use(b).holds(b, "pod", 2)
		v.leave(b)
		refused(t, v.delete(), codes.FailedPrecondition, "snapshot")
		must(t, cmp.Or(c.deleteSnapshot(snapshot), v.delete()))
		restored.holds(a, "pod", 1)
		cloned.holds(b, "pod", 2)
		restored.leave(a)
		cloned.leave(b)
		must(t, cmp.Or(restored.delete(), cloned.delete()))
	}
	a.checkEmpty()
	b.checkEmpty()
	c.target.checkEmpty()
}

func TestAFilesystemFillsALargerDisk(t *testing.T) {
	c := newCluster(t)
	n := startNode(t, "a", "loop")
	v := c.claim("small", "xfs").use(n)
	clone := c.claim("large", "xfs").fromVolume(v.name)
	clone.size = 2 * v.size
	must(t, v.expand(n, 2*v.size))
	if grown, cloned := v.capacity(n), clone.use(n).capacity(n); grown <= v.size || cloned <= v.size {
		t.Errorf("from %d bytes, the volume has grown to %d and its clone to %d", v.size, grown, cloned)
	}
}

func TestAVolumeWithReadOnlyMountOptionsCanBePublishedAgain(t *testing.T) {
	c := newCluster(t)
	n := startNode(t, "a", "loop")
	for _, flags := range [][]string{{"noatime", "ro"}, {"noatime,ro"}} {
		v := c.claim("v", "ext4")
		v.mountFlags = flags
		must(t, v.use(n).publish(n, "pod"))
		if v.write(n, "pod", 1) == nil {
			t.Errorf("with %q the volume takes writes", flags)
		}
		v.leave(n)
	}
}

func TestDataIsNeverFormatted(t *testing.T) {
	c := newCluster(t)
	n := startNode(t, "a", "loop")
	for kind, words := range map[string]string{raw: "has data", "xfs": "holds xfs"} {
		v := c.claim(kind, kind).use(n)
		must(t, v.write(n, "pod", 1))
		v.leave(n)
		v.kind = "ext4"
		must(t, v.export(n.id))
		refused(t, v.stage(n), codes.FailedPrecondition, words)
		n.checkEmpty()
		v.kind = kind
		v.use(n).holds(n, "pod", 1)
		v.leave(n)
	}
}

func TestANodeReachesOnlyItsOwnVolumes(t *testing.T) {
	c := newCluster(t)
	owner, namesake := startNode(t, "a", "loop"), startNode(t, "a", "loop")
	v, other := c.claim("owned", raw).use(owner), c.claim("other", raw)
	must(t, cmp.Or(v.write(owner, "pod", 1), other.create(), other.export(namesake.id)))

	// With the owner's publish context, the other node has the owner's CHAP user but not its secret.
	v.published[namesake.id] = v.published[owner.id]
	refused(t, v.stage(namesake), codes.FailedPrecondition, "this node's key")
	v.published[namesake.id]["host"] = other.published[namesake.id]["host"]
	refused(t, v.stage(namesake), codes.Unauthenticated, "authentication")
	namesake.checkEmpty()

	// A node that is reinstalled has a new ID, and Kubernetes unpublishes by that.
	must(t, cmp.Or(v.unpublish(owner, "pod"), v.unstage(owner), v.unexport(namesake.id)))
	v.use(namesake).holds(namesake, "pod", 1)
}

func TestRefusalsHaveTheirCodes(t *testing.T) {
	c := newCluster(t)
	n := startNode(t, "a", "loop")
	refused(t, c.claim("v", "ext4", "protocol=iser").create(), codes.InvalidArgument, `"protocol"`)
	refused(t, c.claim("v", "ext4", "pool=gold").create(), codes.InvalidArgument, "gold")
	refused(t, c.claim("v", "ext4", "blockSize=1000").create(), codes.InvalidArgument, "1000")
	refused(t, c.claim("v", "ntfs").create(), codes.InvalidArgument, "ext4 or xfs")
	refused(t, c.claim("v", "ext4").fromVolume("gone").create(), codes.NotFound, "gone")
	huge := c.claim("v", "ext4")
	huge.size = 1<<63 - 1
	refused(t, huge.create(), codes.OutOfRange, "")
	c.target.checkEmpty()

	free := func() int64 {
		response, err := c.GetCapacity(t.Context(), &csi.GetCapacityRequest{})
		must(t, err)
		return response.GetAvailableCapacity()
	}
	before := free()
	shell(t, `cd "$1"; for size in 1G 64M 4M 256k 16k 4k; do while fallocate -l $size "$(mktemp filler.XXXXXX)"; do :; done; done 2>/dev/null`, c.target.pool)
	refused(t, c.claim("v", "ext4").create(), codes.ResourceExhausted, "pool")
	if after := free(); before < 1024*mib || after > mib {
		t.Errorf("the capacity was %d, and is %d with the pool full", before, after)
	}
	shell(t, `rm "$1"/filler.*`, c.target.pool)

	v := c.claim("v", "ext4")
	eventually(t, "the pool has room again", func() bool { return v.create() == nil })
	must(t, v.export(n.id))
	c.target.kill()
	refused(t, c.claim("w", "ext4").create(), codes.Unavailable, c.target.url[len("https://"):])
	refused(t, v.unexport(n.id), codes.Unavailable, "did not answer")
	refused(t, v.stage(n), codes.Unavailable, c.target.portal)
	n.checkEmpty()

	c.target.start()
	c.target.await()
	const wrong = "another-token-that-must-not-be-shown"
	must(t, os.WriteFile(n.dir+"/token", []byte(wrong), 0o600))
	c.startController(n.dir + "/token")
	err := v.create()
	refused(t, err, codes.Unauthenticated, "token")
	if strings.Contains(err.Error()+shell(t, `cat "$1"`, c.controller.log), wrong) {
		t.Error("the token is in the error or the log")
	}
}
