//go:build ceph

package ceph

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	librbd "github.com/ceph/go-ceph/rbd"

	"github.com/goiser/goiser/internal/cephconn"
	"github.com/goiser/goiser/internal/config"
	diskpool "github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/backend/rbd"
	"github.com/goiser/goiser/test/internal/rig"
	"github.com/goiser/goiser/test/pools"
)

// newNamespace returns POOL/NAMESPACE, for a test to keep its disks in.
func newNamespace(t *testing.T) string {
	t.Helper()
	path := pool + "/" + rand.Text()
	rig.Run(t, "rbd", "namespace", "create", path)
	return path
}

func poolAt(path string) config.Pool {
	return config.Pool{Kind: config.RBD, Path: path, Ceph: rbd.Options{User: user}}
}

// objects returns the names of a namespace's objects that match a pattern.
func objects(t *testing.T, path, pattern string) []string {
	t.Helper()
	list := rig.Run(t, "rados", "--pool", pool, "--namespace", strings.TrimPrefix(path, pool+"/"), "ls")
	return regexp.MustCompile("(?m)^"+pattern+".*").FindAllString(list, -1)
}

func TestPoolContract(t *testing.T) {
	t.Parallel()
	path := newNamespace(t)
	pools.Contract(t, poolAt(path))
	if left := objects(t, path, "rbd_(id|header|object_map)"); len(left) > 0 {
		t.Errorf("all images were deleted, and %q remain", left)
	}
	p := pools.Open(t, poolAt(path))
	rig.Eventually(t, "the cluster reports the pool's space", func() bool {
		space, err := p.Space()
		rig.Check(t, err)
		return space.Snapshots && space.Free > 0
	})
}

func TestAPoolThatCannotBeOpenedSaysWhy(t *testing.T) {
	t.Parallel()
	for want, c := range map[string]config.Pool{
		"no such pool":      poolAt("absent"),
		"no such namespace": poolAt(pool + "/absent"),
		"may not use it":    {Kind: config.RBD, Path: pool, Ceph: rbd.Options{User: "stranger"}},
		"keyring":           {Kind: config.RBD, Path: pool, Ceph: rbd.Options{Keyring: cluster.dir + "/absent"}},
	} {
		if _, err := diskpool.Open(c); err == nil || !strings.Contains(err.Error(), want) || errors.Is(err, fs.ErrNotExist) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// A server that crashes while it changes a disk that it does not serve leaves such a lock.
func TestAPoolBreaksALockOnlyWhenItsHolderIsDead(t *testing.T) {
	t.Parallel()
	p, disk := pools.Open(t, poolAt(pool)), rand.Text()
	rig.Check(t, p.Create(disk, pools.Size))
	other := rig.Start(t, rig.Command(t, "fio", "--name=job", "--thread", "--ioengine=rbd", "--pool="+pool, "--rbdname="+disk+config.PoolSuffix,
		"--direct=1", "--rw=write", "--rate_iops=5", "--time_based", "--runtime=120"))
	var holder []string // The last is its address.
	rig.Eventually(t, "another client has the lock", func() bool {
		holder = strings.Fields(rig.Run(t, "rbd", "lock", "ls", pool+"/"+disk+config.PoolSuffix))
		return len(holder) > 0
	})
	_, err := p.Open(pools.Image(disk))
	pools.Fails(t, err, backend.ErrInUse)

	other.Kill()
	rig.Run(t, "ceph", "osd", "blocklist", "add", holder[len(holder)-1]) // The cluster then drops its watch without the wait.
	rig.Eventually(t, "the disk can be opened", func() bool {
		b, err := p.Open(pools.Image(disk))
		return err == nil && b.Close() == nil
	})
	p.Write(disk, 1)
}

func TestAPoolRecoversFromBeingBlocklisted(t *testing.T) {
	t.Parallel()
	// Only the connection's log says which address it has.
	log, c := filepath.Join(t.TempDir(), "log"), poolAt(newNamespace(t))
	text, err := os.ReadFile(cluster.config)
	rig.Check(t, err)
	c.Ceph.ConfigFile = filepath.Join(t.TempDir(), "ceph.conf")
	rig.Check(t, os.WriteFile(c.Ceph.ConfigFile, fmt.Appendf(text, "[client]\nlog_file = %s\ndebug_ms = 1\n", log), 0o600))
	p := pools.Open(t, c)
	var match []string
	rig.Eventually(t, "the connection logs its address", func() bool {
		text, _ := os.ReadFile(log)
		match = regexp.MustCompile(`(\S+) --> .*osd_op`).FindStringSubmatch(string(text))
		return match != nil
	})
	rig.Run(t, "ceph", "osd", "blocklist", "add", match[1])
	rig.Eventually(t, "the pool notices", func() bool {
		_, err := p.Exists(pools.Image("a"))
		return err != nil && strings.Contains(err.Error(), "blocklisted the pool's connection")
	})
	rig.Check(t, p.Create("a", pools.Size))
}

func TestAPoolRemovesTheSourcesThatCephHasLeftInItsTrash(t *testing.T) {
	t.Parallel()
	path := newNamespace(t)
	p := pools.Open(t, poolAt(path))
	for _, disk := range []string{"needed", "left"} {
		rig.Check(t, p.Create(disk, pools.Size))
		p.Write(disk, 1)
		p.Take(disk+"@s", nil)
		rig.Check(t, p.Clone("of-"+disk, pools.Image(disk+"@s"), pools.Size))
		p.Remove(disk+"@s", disk)
	}
	rig.Check(t, p.Create("by-hand", pools.Size))
	rig.Run(t, "rbd", "trash", "move", path+"/by-hand.disk")

	conn, err := cephconn.Dial("", user, "", nil)
	rig.Check(t, err)
	defer conn.Shutdown()
	ioctx, err := conn.OpenPool(pool, strings.TrimPrefix(path, pool+"/"))
	rig.Check(t, err)
	defer ioctx.Destroy()
	trash := func() map[string]string {
		entries, err := librbd.GetTrashList(ioctx)
		rig.Check(t, err)
		ids := map[string]string{}
		for _, entry := range entries {
			ids[entry.Name] = entry.Id
		}
		return ids
	}
	// A client that has the source open keeps Ceph from removing it with its last clone.
	source, err := librbd.OpenImageById(ioctx, trash()["left.disk"], librbd.NoSnapshot)
	rig.Check(t, err)
	p.Remove("of-left")
	before := trash()
	rig.Check(t, source.Close())

	next, err := diskpool.Open(poolAt(path))
	rig.Check(t, err)
	rig.Eventually(t, "the source is removed", func() bool { return trash()["left.disk"] == "" })
	rig.Check(t, next.Close())
	if after := trash(); len(before) != 3 || len(after) != 2 {
		t.Errorf("the trash had %v, and has %v", before, after)
	}
	p.Holds("of-needed", 1, pools.Size)
}
