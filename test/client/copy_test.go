package client

import (
	"cmp"
	"encoding/hex"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/initiator/transfer"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

const mib = 1 << 20

func diskURL(address string, lun int) string {
	return fmt.Sprintf("iscsi://%s/%s/%d", address, rig.TargetName, lun)
}

// copyLUNs copies LUN 0 of a target to its LUN 1.
func copyLUNs(t *testing.T, address string, options transfer.Options) error {
	options.Initiator.InitiatorName = rig.InitiatorName
	return transfer.Copy(t.Context(), transfer.Disk(diskURL(address, 0)), transfer.Disk(diskURL(address, 1)), options)
}

func carried(p *rig.Proxy) int { return p.Bytes(rig.ToTarget) + p.Bytes(rig.ToInitiator) }

func filled(t *testing.T, data []byte) *backend.Memory {
	memory := rig.Memory(t, int64(len(data)))
	_, err := memory.WriteAt(data, 0)
	rig.Check(t, err)
	return memory
}

func readFile(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	rig.Check(t, err)
	return data
}

func allocated(t *testing.T, path string) int64 {
	t.Helper()
	var stat unix.Stat_t
	rig.Check(t, unix.Stat(path, &stat))
	return stat.Blocks * 512
}

func TestTargetCopiesBetweenItsDisks(t *testing.T) {
	const size, offset = 40 * mib, 777
	data, old := rig.Random(1, size), rig.Random(2, size)
	clear(data[5*mib : 9*mib])
	to := filled(t, old)
	proxy := rig.NewProxy(t, rig.Serve(t, rig.Disks(filled(t, data), to)).Address)
	rig.Check(t, copyLUNs(t, proxy.Address, transfer.Options{Offset: offset, Length: new(int64(size - 2*offset))}))
	copy(old[offset:size-offset], data[offset:])
	rig.Same(t, "the destination", to.View(0, size), old)
	if carried(proxy) > 2*mib {
		t.Errorf("%d bytes crossed the network", carried(proxy))
	}
	if mapped, _, _ := to.Allocation(6 * mib); mapped {
		t.Error("zeros take space in the destination")
	}

	rig.Check(t, copyLUNs(t, proxy.Address, transfer.Options{WriteZeros: true}))
	if mapped, length, _ := to.Allocation(0); !mapped || length != size {
		t.Errorf("writing zeros allocated only %d bytes", length)
	}
}

// hooked is a backend that runs a function, which may fail, ahead of each write and flush.
type hooked struct {
	backend.Backend
	write func(p []byte, offset int64) error
	sync  error
}

func (h *hooked) WriteAt(p []byte, offset int64) (int, error) {
	if err := h.write(p, offset); err != nil {
		return 0, err
	}
	return h.Backend.WriteAt(p, offset)
}

func (h *hooked) Sync() error { return cmp.Or(h.sync, h.Backend.Sync()) }

func TestCopyOnTheTargetSurvivesFaults(t *testing.T) {
	const size, place = 64 * mib, 35 * mib
	data := rig.Random(1, size)
	for name, c := range map[string]struct {
		// inject runs ahead of the writes at one place.
		inject func(count int32, p []byte, proxy *rig.Proxy) error
		sync   error
		want   string
	}{
		"one failed write": {inject: func(count int32, _ []byte, _ *rig.Proxy) error {
			return map[int32]error{1: syscall.EIO}[count]
		}},
		"a lost session": {inject: func(count int32, _ []byte, proxy *rig.Proxy) error {
			if count == 1 {
				proxy.Cut()
			}
			return nil
		}},
		"no space":       {want: initiator.ErrNoSpace.Error(), inject: func(int32, []byte, *rig.Proxy) error { return syscall.ENOSPC }},
		"a failed flush": {want: "cannot flush", sync: syscall.EIO, inject: func(int32, []byte, *rig.Proxy) error { return nil }},
		"a wrong byte": {want: transfer.ErrMismatch.Error(), inject: func(_ int32, p []byte, _ *rig.Proxy) error {
			p[0]++
			return nil
		}},
	} {
		t.Run(name, func(t *testing.T) {
			var count atomic.Int32
			var proxy atomic.Pointer[rig.Proxy]
			to := rig.Memory(t, size)
			faulty := &hooked{Backend: to, sync: c.sync, write: func(p []byte, offset int64) error {
				if offset != place {
					return nil
				}
				return c.inject(count.Add(1), p, proxy.Load())
			}}
			proxy.Store(rig.NewProxy(t, rig.Serve(t, rig.Disks(filled(t, data), faulty)).Address))
			err := copyLUNs(t, proxy.Load().Address, transfer.Options{Verify: true})
			if c.want == "" {
				rig.Check(t, err)
				rig.Same(t, "the destination", to.View(0, size), data)
			} else if err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want %q", err, c.want)
			}
		})
	}
}

// After a migration, two servers have the same target name and the same NAAs.
func TestAnotherServersDiskIsNotTakenForTheSource(t *testing.T) {
	data, to := rig.Random(1, 4*mib), rig.Memory(t, 4*mib)
	old, migrated := rig.Disks(filled(t, data)), rig.Disks(filled(t, rig.Random(2, 4*mib)), to)
	naa := append([]byte{0x60}, rig.Random(3, 15)...)
	old.Targets[0].Disks[0].NAA, migrated.Targets[0].Disks[0].NAA = naa, naa
	expect(t, 0, "^$", "%s/iser-init copy --initiator-name %s %s %s", rig.Programs(t), rig.InitiatorName,
		rig.Serve(t, old).URL("iscsi", 0), rig.Serve(t, migrated).URL("iscsi", 1))
	rig.Same(t, "the destination", to.View(0, len(data)), data)
}

// extendedCopy sends one segment, from the disk that gets the command to the one at a URL.
func extendedCopy(t *testing.T, source *initiator.Disk, url string, from, to, blocks int) error {
	destination, err := initiator.Dial(t.Context(), url, initiator.Options{InitiatorName: rig.InitiatorName})
	rig.Check(t, err)
	defer destination.Close()
	const disk = "e400000001030010%s0000000000000200"
	list, err := hex.DecodeString(fmt.Sprintf("00180040000000000000001c00000000"+disk+disk+"02000018000000010000%04x%016x%016x",
		source.Info().NAA, destination.Info().NAA, blocks, from, to))
	rig.Check(t, err)
	_, err = source.Do(t.Context(), initiator.Command{CDB: []byte{0: 0x83, 13: byte(len(list)), 15: 0}, Out: list})
	return err
}

func TestCopyOnXFSSharesBlocks(t *testing.T) {
	guest.Need(t, "mkfs.xfs")
	const size = 64 * mib
	dir, data := rig.NewFilesystem(t, "xfs").Dir, rig.Random(1, size)
	from, to := filepath.Join(dir, "from"), rig.FileIn(t, dir, "to", size)
	rig.Check(t, os.WriteFile(from, data, 0o600))
	address := rig.FreeAddress(t)
	rig.ServeProcess(t, "--listen", address, "--iqn", rig.TargetName, from, to)
	free := func() int64 {
		rig.Run(t, "sync", "-f", dir)
		var stat unix.Statfs_t
		rig.Check(t, unix.Statfs(dir, &stat))
		return int64(stat.Bfree) * stat.Bsize
	}
	before := free()
	rig.Check(t, copyLUNs(t, address, transfer.Options{Verify: true}))
	if used := before - free(); used > size/8 {
		t.Errorf("the copy took %d bytes", used)
	}

	// The two disks are still separate.
	source, err := initiator.Dial(t.Context(), diskURL(address, 0), initiator.Options{InitiatorName: rig.InitiatorName})
	rig.Check(t, err)
	defer source.Close()
	_, err = source.WriteAt(make([]byte, mib), 0)
	rig.Check(t, err)
	rig.Same(t, "the destination", readFile(t, to), data)

	// Other hosts send segments that begin and end within a block of the filesystem, or out of step.
	for _, shift := range []int{8, 3} {
		const first, blocks = 4101, 1000
		before := readFile(t, to)
		rig.Check(t, extendedCopy(t, source, diskURL(address, 1), first, first+shift, blocks))
		copy(before[(first+shift)*512:], data[first*512:][:blocks*512])
		rig.Same(t, "the destination", readFile(t, to), before)
	}

	before = free()
	rig.Check(t, copyLUNs(t, address, transfer.Options{WriteZeros: true}))
	if used := before - free(); used < size/2 {
		t.Errorf("a fully allocated copy took only %d bytes", used)
	}
}

func TestCopyWithTGT(t *testing.T) {
	guest.Need(t, "tgtd")
	const size = 64 << 30
	data := rig.Random(1, mib)
	from, to := rig.File(t, size, data...), rig.File(t, size, rig.Random(2, 2*mib)...)
	tgt := rig.ServeTGT(t, from)
	tgt.Admin("--op", "new", "--mode", "logicalunit", "--tid", "1", "--lun", "2", "-b", to)
	for _, lun := range []string{"1", "2"} {
		tgt.Admin("--op", "update", "--mode", "logicalunit", "--tid", "1", "--lun", lun, "--params", "thin_provisioning=1")
	}
	proxy, back := rig.NewProxy(t, tgt.Address), filepath.Join(t.TempDir(), "back")
	expect(t, 0, "^$", "set -e; export PATH=%s; iser-init copy --verify %s %s; iser-init copy --length 2M %[3]s %s",
		rig.Programs(t), diskURL(proxy.Address, 1), diskURL(proxy.Address, 2), back)
	rig.Same(t, "the copy", readFile(t, back), append(data, make([]byte, mib)...))
	if carried(proxy) > 16*mib {
		t.Errorf("%d bytes crossed the network", carried(proxy))
	}
}

func TestCopyRespectsQEMUsLocks(t *testing.T) {
	guest.Need(t, "qemu-io")
	image, other := rig.File(t, mib), rig.File(t, mib)
	qemu := rig.Command(t, "stdbuf", "-oL", "qemu-io", "-f", "raw", "-c", "write 0 512", "-c", "sleep 600000", image)
	rig.Start(t, qemu).Line("wrote")
	const line = "%s/iser-init copy %s %s"
	expect(t, 1, "cannot write .* in use", line, rig.Programs(t), other, image)
	expect(t, 0, "the source open for writing", line, rig.Programs(t), image, other)
	expect(t, 0, "the source open for writing", line+" <%s", rig.Programs(t), "-", other, image)
}

func TestHolesAreZeroedOnABlockDevice(t *testing.T) {
	guest.NeedRoot(t)
	const size = 8 * mib
	data := rig.Random(1, mib)
	url := rig.Serve(t, rig.Disks(filled(t, append(data, make([]byte, size)...)))).URL("iscsi", 0)
	// With an offset of 1, the holes are not whole sectors of the device.
	for _, offset := range []int{0, 1} {
		backing := rig.File(t, size, rig.Random(2, size)...)
		device := strings.TrimSpace(rig.Run(t, "losetup", "--find", "--show", backing))
		expect(t, 0, "^$", "%s/iser-init copy --verify --offset %d --length 8M %s %s", rig.Programs(t), offset, url, device)
		rig.Run(t, "losetup", "--detach", device)
		rig.Same(t, "the device", readFile(t, backing), append(data[offset:mib:mib], make([]byte, size-mib+offset)...))
		if offset == 0 && allocated(t, backing) > size/2 {
			t.Errorf("the device still takes %d bytes", allocated(t, backing))
		}
	}
}

func TestGuestCopyOnLIO(t *testing.T) {
	guest.Only(t, guest.RXE)
	const size, port = 4 * mib, "3262"
	data := rig.Random(1, size)
	from, to := rig.File(t, size, data...), rig.File(t, size)
	guest.Peers(t, `lio_target "$1" "$2" "$4"
		disk=/sys/kernel/config/target/core/fileio_$4/second lun=/sys/kernel/config/target/iscsi/$1/tpgt_1/lun/lun_1
		mkdir "$disk" "$lun"
		echo "fd_dev_name=$3,fd_dev_size=$(stat -c %s "$3"),fd_buffered_io=1" >"$disk/control"
		echo 1 >"$disk/enable"
		echo 5ec0 >"$disk/wwn/vpd_unit_serial"
		ln -s "$disk" "$lun/disk"`, rig.TargetName, from, to, port)
	proxy := rig.NewProxy(t, os.Getenv("LAB_IP")+":"+port)
	rig.Check(t, copyLUNs(t, proxy.Address, transfer.Options{}))
	rig.Same(t, "the destination", readFile(t, to), data)
	if carried(proxy) > mib {
		t.Errorf("%d bytes crossed the network", carried(proxy))
	}
}
