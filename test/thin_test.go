package test

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

// thinVolume returns a volume of 32 MiB, as LVM makes them, and a function that counts its mapped sectors.
func thinVolume(t *testing.T) (path string, mapped func() string) {
	rig.Run(t, "modprobe", "-a", "loop", "dm_thin_pool")
	loop := func(size int64) string {
		device := strings.TrimSpace(rig.Run(t, "losetup", "--find", "--show", rig.FileIn(t, rig.MemoryDir(t), "behind", size)))
		t.Cleanup(func() { rig.Run(t, "losetup", "--detach", device) })
		return device
	}
	create := func(name, table string) string {
		rig.Run(t, "dmsetup", "create", "--noudevsync", name, "--table", table)
		t.Cleanup(func() { rig.Run(t, "dmsetup", "remove", "--noudevsync", "--retry", name) })
		rig.Run(t, "dmsetup", "mknodes")
		return filepath.Join("/dev/mapper", name)
	}
	pool := create("pool", "0 131072 thin-pool "+loop(8*mib)+" "+loop(64*mib)+" 128 0")
	rig.Run(t, "dmsetup", "message", "pool", "0", "create_thin 0")
	return create("thin", "0 65536 thin "+pool+" 0"), func() string { return strings.Fields(rig.Run(t, "dmsetup", "status", "thin"))[3] }
}

func TestGuestThinVolumeGivesSpaceBack(t *testing.T) {
	guest.Only(t, guest.RXE)
	path, mapped := thinVolume(t)
	file, err := backend.OpenFile(path, backend.FileOptions{})
	rig.Check(t, err)
	t.Cleanup(func() { rig.Check(t, file.Close()) })
	disk := rig.Dial(t, rig.Serve(t, rig.Disks(file)).URL("iscsi", 0), initiator.Options{})
	if info := disk.Info(); !info.Thin || info.ZeroingFrees || info.DiscardGranularity != 64<<10 {
		t.Errorf("the disk shows %+v", info)
	}
	want := rig.Random(1, 2*mib)
	_, err = disk.WriteAt(want, 0)
	rig.Check(t, err)
	rig.Check(t, disk.Sync(t.Context()))
	if got := mapped(); got != "4096" {
		t.Fatalf("%s sectors are mapped after the write", got)
	}

	// The discard has one block on each side of whole chunks, and the zeroing less than a chunk.
	const from, to = mib/2 - 512, 3*mib/2 + 512
	rig.Check(t, disk.Discard(t.Context(), from, to-from))
	rig.Eventually(t, "the pool has the space back", func() bool { return mapped() == "2048" })
	rig.Check(t, disk.WriteZeroes(t.Context(), 512, 8192))
	clear(want[512 : 512+8192])
	got := make([]byte, len(want))
	_, err = disk.ReadAt(got, 0)
	rig.Check(t, err)
	rig.Same(t, "what lies before the discard", got[:from], want[:from])
	rig.Same(t, "what lies after the discard", got[to:], want[to:])
}
