//go:build ceph

package ceph

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/backend/rbd"
	"github.com/goiser/goiser/test/internal/rig"
)

// member is a gateway's backend, in this process.
type member struct {
	backend.Backend
	backend.Shared
	mu   sync.Mutex
	last backend.View
}

func join(t *testing.T, image, name string) *member {
	t.Helper()
	b, err := rbd.Open(image, rbd.Options{User: user})
	rig.Check(t, err)
	t.Cleanup(func() { rig.Check(t, b.Close()) })
	m := &member{Backend: b, Shared: b.(backend.Shared)}
	leave, err := m.Join(name, func(view backend.View) {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.last = view
	})
	rig.Check(t, err)
	t.Cleanup(leave)
	return m
}

func (m *member) view() backend.View {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.last
}

func holds(t *testing.T, b backend.Backend, off int64, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := b.ReadAt(got, off)
	rig.Check(t, err)
	rig.Same(t, "the image", got, want)
}

func TestDiscardRepeatAndAllocation(t *testing.T) {
	t.Parallel()
	const object = 4 << 20
	image := newImage(t, "256M")
	b := join(t, image, "a").Backend
	want := rig.Random(1, 3*object)
	_, err := b.WriteAt(want, object)
	rig.Check(t, err)
	for _, r := range [][2]int64{{512, 512}, {object - 1536, object + 4096}} {
		rig.Check(t, b.(backend.Discarder).Discard(object+r[0], r[1]))
		clear(want[r[0]:][:r[1]])
	}
	rig.Check(t, b.(backend.Repeater).WriteSame(want[:512], object+8192, 5*512))
	copy(want[8192:], bytes.Repeat(want[:512], 5))
	holds(t, b, object, want)

	for off, mapped := range map[int64]bool{0: false, object - 512: false, object: true, 2*object + 512: false, 3*object + 8192: true, 200 << 20: false} {
		got, length, err := b.(backend.Mapper).Allocation(off)
		if err != nil || got != mapped || length < 1 || length > b.Size()-off {
			t.Fatalf("at %d: allocated %v for %d bytes, %v", off, got, length, err)
		}
		if !mapped {
			holds(t, b, off, make([]byte, length))
		}
	}

	reader, err := rbd.Open(image, rbd.Options{User: "client." + user, ReadOnly: true})
	rig.Check(t, err)
	defer reader.Close()
	holds(t, reader, object, want)
	if _, err := reader.WriteAt(want[:512], 0); !errors.Is(err, syscall.EROFS) {
		t.Errorf("a write to a read-only image: %v", err)
	}
}

func TestCloneIsAnotherDiskWithItsParentsData(t *testing.T) {
	t.Parallel()
	image, data := newImage(t, "16M"), rig.Random(2, 8192)
	parent := join(t, image, "a")
	_, err := parent.WriteAt(data, 0)
	rig.Check(t, err)
	rig.Check(t, parent.Update(func([]byte) ([]byte, []byte, error) { return []byte("reserved"), nil, nil }))
	rig.Run(t, "rbd", "snap", "create", image+"@base")
	rig.Run(t, "rbd", "clone", "--rbd-default-clone-format=2", image+"@base", image+"-clone")

	clone := join(t, image+"-clone", "a")
	if clone.Backend.(backend.Identifier).ID() == parent.Backend.(backend.Identifier).ID() || len(clone.view().Record) > 0 {
		t.Error("the clone has its parent's identity or reservations")
	}
	if allocated, _, err := clone.Backend.(backend.Mapper).Allocation(0); !allocated || err != nil {
		t.Errorf("the parent's data is not allocated: %v", err)
	}
	rig.Check(t, clone.Backend.(backend.Discarder).Discard(512, 512))
	clear(data[512:1024])
	holds(t, clone, 0, data)
}

func TestConcurrentUpdatesAreAtomic(t *testing.T) {
	t.Parallel()
	const each = 15
	image := newImage(t, "16M")
	members := []*member{join(t, image, "a"), join(t, image, "b"), join(t, image, "c")}
	var all sync.WaitGroup
	for _, m := range members {
		all.Go(func() {
			for range each {
				if err := m.Update(func(record []byte) ([]byte, []byte, error) { return append(record, 1), nil, nil }); err != nil {
					t.Error(err)
				}
			}
		})
	}
	all.Wait()
	for i, m := range members {
		rig.Eventually(t, "every update is seen", func() bool { return len(m.view().Record) == each*len(members) })
		if m.view().Self != i+1 {
			t.Errorf("gateway %d has the number %d", i+1, m.view().Self)
		}
	}
}

func TestHandingOverBackAndForth(t *testing.T) {
	t.Parallel()
	image := newImage(t, "16M")
	active, standby := join(t, image, "a"), join(t, image, "b")
	for round := range uint64(4) {
		data := rig.Random(round, 4096)
		_, err := active.WriteAt(data, 0)
		rig.Check(t, err)
		if _, err := standby.WriteAt(make([]byte, 4096), 0); !errors.Is(err, backend.ErrStandby) {
			t.Fatalf("a standby's write: %v", err)
		}
		rig.Eventually(t, "a takeover", func() bool { return standby.TakeOver() == nil }) // it may be rejoining
		active, standby = standby, active
		holds(t, active, 0, data)
	}
}

// A gateway whose lock is broken is not asked to hand over, as one without a watch is not.
func TestTakeOverOutlastsTheOldLease(t *testing.T) {
	t.Parallel()
	image := newImage(t, "16M")
	old, successor := join(t, image, "a"), join(t, image, "b")
	var locks []struct{ ID, Locker string }
	rig.Check(t, json.Unmarshal([]byte(rig.Run(t, "rbd", "lock", "ls", "--format=json", image)), &locks))
	rig.Run(t, "rbd", "lock", "rm", image, locks[0].ID, locks[0].Locker)
	const lease = time.Second
	began := time.Now()
	rig.Check(t, successor.TakeOver())
	if time.Since(began) < lease { // A busy machine can only make it longer.
		t.Error("the successor is active while the old gateway may still trust its reads")
	}
	written, got := rig.Random(1, 512), make([]byte, 512)
	_, err := successor.WriteAt(written, 0)
	rig.Check(t, err)
	if _, err := old.ReadAt(got, 0); err == nil {
		rig.Same(t, "what the old gateway reads", got, written)
	}
}

func TestOneNameCannotRunTwice(t *testing.T) {
	t.Parallel()
	image := newImage(t, "16M")
	join(t, image, "a")
	twin, err := rbd.Open(image, rbd.Options{})
	rig.Check(t, err)
	defer twin.Close()
	if _, err := twin.(backend.Shared).Join("a", func(backend.View) {}); err == nil || !strings.Contains(err.Error(), "state directory") {
		t.Error(err)
	}
}

func TestAnotherClientsLockIsLeftAlone(t *testing.T) {
	t.Parallel()
	image := newImage(t, "16M")
	rig.Run(t, "rbd", "lock", "add", image, "somebody")
	m := join(t, image, "a")
	if err := m.TakeOver(); err == nil || !strings.Contains(err.Error(), "not a gateway") || m.view().Active != 0 {
		t.Errorf("%v, %+v", err, m.view())
	}
}

// deadConfig returns a configuration whose monitor takes connections, and says nothing.
func deadConfig(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	rig.Check(t, err)
	t.Cleanup(func() { listener.Close() })
	text := fmt.Sprintf("[global]\nmon_host = v2:%s\nkeyring = %s/keyring\n", listener.Addr(), cluster.dir)
	return rig.File(t, int64(len(text)), []byte(text)...)
}

func TestBadInput(t *testing.T) {
	t.Parallel()
	good, cached := newImage(t, "16M"), newImage(t, "16M")
	rig.Run(t, "rbd", "config", "image", "set", cached, "rbd_cache", "true")
	wrongKey := filepath.Join(t.TempDir(), "keyring")
	rig.Run(t, "ceph-authtool", "--create-keyring", wrongKey, "--gen-key", "--name", "client."+user)
	for _, c := range []struct {
		image   string
		options rbd.Options
		want    string
	}{
		{good, rbd.Options{ConfigFile: deadConfig(t)}, "no monitor answered"},
		{good, rbd.Options{ConfigFile: filepath.Join(t.TempDir(), "absent")}, "no such file"},
		{good, rbd.Options{ConfigFile: rig.File(t, 3, '[', '[', '[')}, "not a Ceph configuration"},
		{good, rbd.Options{User: user, Keyring: wrongKey}, "refused the key"},
		{good, rbd.Options{Keyring: wrongKey}, "keyring"},
		{good, rbd.Options{User: "stranger"}, "may not use it"},
		{"absent/image", rbd.Options{}, "no such pool"},
		{pool + "/absent", rbd.Options{}, "no such image"},
		{newImage(t, "16M", "--image-feature", "layering"), rbd.Options{}, "lacks the feature exclusive-lock"},
		{cached, rbd.Options{}, "rbd_cache"},
	} {
		_, err := rbd.Open(c.image, c.options)
		if err == nil || !strings.Contains(err.Error(), c.want) || !strings.Contains(err.Error(), c.image) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got %v, want %q", err, c.want)
		}
		t.Log(err)
	}
}
