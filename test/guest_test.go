package test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

// TestOnDevices boots one guest for each kind of device. Tests named TestGuest run only there.
func TestOnDevices(t *testing.T) {
	t.Parallel()
	const shared = "LoginTable|History|PoolIsWholeAfterADisconnect|NoAllocations|LogoutRequest|FullWindow|Redirect|LUNsCome|PulledCable|LimitSlows"
	for _, kind := range []guest.Device{guest.RXE, guest.SIW} {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			guest.Run(t, guest.Options{Device: kind, Timeout: 10 * time.Minute}, "./test", "^Test(Guest|"+shared+")")
		})
	}
}

// guestFile returns a disk's file in the guest's memory.
func guestFile(t *testing.T) string {
	guest.Inside(t)
	path := "/dev/shm/" + strings.ReplaceAll(t.Name(), "/", "-")
	rig.Check(t, os.WriteFile(path, nil, 0o600))
	rig.Check(t, os.Truncate(path, 64*mib))
	return path
}

func portOf(address string) string { return fmt.Sprint(netip.MustParseAddrPort(address).Port()) }

// serveProgram runs iser-target on the device's address.
func serveProgram(t *testing.T, over transport, file string) (address string) {
	address = freeAddress(t, device)
	rig.ServeProcess(t, "--listen", address, "--iqn", rig.TargetName, "--allow", "any", "--transport", over, file)
	return address
}

// kernelDisk logs the kernel in over iSER until the test ends, with settings of iscsiadm's.
func kernelDisk(t *testing.T, address string, settings ...string) string {
	t.Helper()
	disk := guest.Peers(t, `kernel_login "$1" "$2" iser "${@:3}"`, append([]string{rig.TargetName, portOf(address)}, settings...)...)
	t.Cleanup(func() { guest.Peers(t, `kernel_logout "$@"`, rig.TargetName, portOf(address)) })
	return disk
}

func TestGuestOursToLIO(t *testing.T) {
	const name = "iqn.2026-01.test.lab:lio"
	_, kind := guest.Inside(t)
	file, address := guestFile(t), freeAddress(t, device)
	guest.Peers(t, `lio_target "$@"`, name, file, portOf(address))
	roundTrip(t, "iser://"+address+"/"+name+"/0", file)
	if kind == guest.SIW {
		roundTrip(t, "iser+tcp://"+address+"/"+name+"/0", file)
	}
	wantText(t, rig.Run(t, "iser-init", "discover", "iser://"+address), name, address)
}

func TestGuestOursToTGT(t *testing.T) {
	const name = "iqn.2026-01.test.lab:tgt"
	addr, file := guest.Only(t, guest.RXE), guestFile(t)
	guest.Peers(t, `tgt_target "$@"`, name, file, rig.InitiatorName)
	t.Cleanup(func() { guest.Peers(t, `tgt_stop`) })
	roundTrip(t, fmt.Sprintf("iser://%s/%s/1", addr, name), file)
	wantText(t, rig.Run(t, "iser-init", "discover", "--initiator-name", rig.InitiatorName, fmt.Sprint("iser://", addr)), name)
}

func TestGuestOursToOurs(t *testing.T) {
	_, kind := guest.Inside(t)
	file := guestFile(t)
	url := urlOf(device, serveProgram(t, device, file), 0)
	roundTrip(t, url, file)

	var info struct {
		Registration       string
		RemoteInvalidation bool `json:"remote_invalidation"`
	}
	rig.Check(t, json.Unmarshal([]byte(rig.Run(t, "iser-init", "info", "--json", url)), &info))
	equal(t, "registration", info.Registration, map[guest.Device]string{guest.RXE: "window", guest.SIW: "per-command"}[kind])
	equal(t, "remote invalidation", info.RemoteInvalidation, kind == guest.RXE)
}

func TestGuestLibiscsiToOurs(t *testing.T) {
	guest.Only(t, guest.RXE)
	server := serve(t, device, rig.Disks(rig.Memory(t, 64*mib)))
	rig.Run(t, "iscsi-perf", "-t", "2", "-m", "16", "-b", "8", server.URL(device, 0))
	var read uint64
	for _, traffic := range server.Status().Traffic {
		read += traffic.Bytes
		equal(t, "errors", traffic.Errors, 0)
	}
	if read < 16*8*block {
		t.Fatalf("libiscsi moved only %d bytes", read)
	}
}

// Before 1.20, libiscsi has room for only its first login response on iSER. The target's long name
// makes a later one outgrow the 128 bytes of an ordinary receive.
func TestGuestLibiscsiLogsInWithCHAP(t *testing.T) {
	guest.Only(t, guest.RXE)
	mutual := target.Credentials{User: strings.Repeat("n", 200), Secret: targetSecret.Secret}
	server := serveWithCHAP(t, device, userSecret, mutual)
	inquire := func(secret, query string) string {
		url := strings.Replace(server.URL(device, 0), "//", "//"+userSecret.User+"%"+secret+"@", 1)
		return guest.Peers(t, `libiscsi_1_20 iscsi-inq "$1" 2>&1 || true`, url+query)
	}
	wantText(t, inquire(userSecret.Secret, ""), "Vendor:GOISER")
	wantText(t, inquire(userSecret.Secret, "?target_user="+mutual.User+"&target_password="+mutual.Secret), "Vendor:GOISER")
	wantText(t, inquire("a-mistaken-secret", ""), "Authentication failure")
}

func TestGuestKernelToOurs(t *testing.T) {
	for _, over := range []transport{device, builtin} {
		t.Run(over, func(t *testing.T) {
			if over == builtin {
				guest.Only(t, guest.SIW)
			}
			file := guestFile(t)
			disk := kernelDisk(t, serveProgram(t, over, file))
			guest.Peers(t, `cd "$3"; mkdir mnt; head -c 6M /dev/urandom >blob
				fio --name=verify --filename="$1" --direct=1 --ioengine=libaio --rw=randwrite --bsrange=512-512k \
					--iodepth=32 --size=24M --verify=crc32c --verify_state_save=0
				mkfs.ext4 -qF "$1"; mount "$1" mnt; cp blob mnt/; umount mnt
				e2fsck -fn "$2"; debugfs -R 'cat blob' "$2" | cmp - blob`, disk, file, t.TempDir())
		})
	}
}

// With SHA-256 and a challenge of its own, the second and third login responses outgrow the 128
// bytes that the kernel's ordinary receives hold.
func TestGuestKernelManagesDiskAfterMutualCHAP(t *testing.T) {
	guest.Inside(t)
	memory := rig.Memory(t, 64*mib)
	config := rig.Disks(memory)
	config.Targets[0].Access = []target.Rule{{CHAP: userSecret, MutualCHAP: targetSecret}}
	server := serve(t, device, config)
	wantText(t, guest.Peers(t, `kernel_discover "$1"`, portOf(server.Address)), server.Address+",1 "+rig.TargetName)
	const auth = "node.session.auth."
	disk := kernelDisk(t, server.Address, auth+"authmethod=CHAP", auth+"chap_algs=SHA256",
		auth+"username="+userSecret.User, auth+"password="+userSecret.Secret,
		auth+"username_in="+targetSecret.User, auth+"password_in="+targetSecret.Secret)
	other := rig.Dial(t, server.URL(device, 0), initiator.Options{CHAP: userSecret, TargetCHAP: targetSecret})

	t.Run("sg_persist", func(t *testing.T) {
		wantText(t, guest.Peers(t, `sg_persist -n -o -G -S abc1 "$1"; sg_persist -n -o -R -K abc1 -T 1 "$1"; sg_persist -n -r "$1"`, disk),
			"Key=0xabc1", "Write Exclusive")
		_, err := other.WriteAt(make([]byte, block), 0)
		wantError(t, err, initiator.ErrReservationConflict)
		guest.Peers(t, `sg_persist -n -o -C -K abc1 "$1"`, disk)
		put(t, other, make([]byte, block))
	})
	t.Run("fstrim", func(t *testing.T) {
		dir := t.TempDir()
		guest.Peers(t, `mkfs.ext4 -qF "$1"; mount "$1" "$2"; head -c 8M /dev/urandom >"$2/blob"; sync; rm "$2/blob"; sync`, disk, dir)
		before := allocated(t, memory)
		guest.Peers(t, `fstrim "$1"; umount "$1"`, dir)
		if freed := before - allocated(t, memory); freed < 7*mib {
			t.Fatalf("fstrim freed %d bytes of a file of 8 MiB", freed)
		}
	})
	for _, reset := range []string{"--device", "--target"} {
		t.Run("sg_reset"+reset, func(t *testing.T) {
			wantText(t, guest.Peers(t, `sg_reset --no-esc "$2" "$1"; sg_turs -v "$1" 2>&1 || true`, disk, reset), "reset")
			rig.Same(t, "a read after the reset", []byte(guest.Peers(t, `dd if="$1" iflag=direct bs=4k count=1 | wc -c`, disk)), []byte("4096"))
		})
	}
	equal(t, "failed logins", len(server.Status().LoginFailures), 0)
}

// The kernel takes a loopback address to mean every RDMA device.
func TestGuestDefaultAddressIsClosedToTheFabric(t *testing.T) {
	addr, _ := guest.Inside(t)
	process := rig.ServeProcess(t, "--iqn", rig.TargetName, guestFile(t))
	equal(t, "the default URL", process.URL(tcp), urlOf(tcp, "127.0.0.1:3260", 0))
	rig.Run(t, "iser-init", "info", process.URL(builtin))

	equal(t, "RDMA listeners", strings.Contains(rig.Run(t, "rdma", "resource", "show", "cm_id"), "iser-target"), false)
	refusal(t, rig.Command(t, "iser-init", "info", urlOf(device, addr.String(), 0)))
	equal(t, "the kernel's login", guest.Peers(t, `kernel_login "$1" 3260 iser "node.conn[0].timeo.login_timeout=3" || { echo refused; iscsiadm -m node -T "$1" -o delete >&2; }`, rig.TargetName), "refused")
}

// lockingAtMost returns the words that run a command under an ordinary user's limit on locked memory.
func lockingAtMost(bytes int) []string {
	return []string{"prlimit", fmt.Sprint("--memlock=", bytes), "setpriv", "--bounding-set=-ipc_lock"}
}

func TestGuestUsualLimitOnLockedMemory(t *testing.T) {
	file, address, limited := guestFile(t), freeAddress(t, device), lockingAtMost(8*mib)
	process := rig.Start(t, rig.Command(t, limited[0], append(limited[1:],
		"iser-target", "serve", "--listen", address, "--allow", "any", "--transport", device, file)...))
	roundTrip(t, process.URL(device), file, limited...)
	wantText(t, process.Log(), "locked memory is limited")
}

func TestGuestEachObstacleHasItsOwnMessage(t *testing.T) {
	file := guestFile(t)
	info := func(address string, wrapper ...string) string {
		args := slices.Concat(wrapper, []string{"iser-init", "info", urlOf(device, address, 0)})
		return refusal(t, rig.Command(t, args[0], args[1:]...))
	}
	wantText(t, info(serveProgram(t, tcp, rig.File(t, mib))), "TCP but not iSER", "iscsi://")
	address := serveProgram(t, device, file)
	wantText(t, info(address, lockingAtMost(16*kib)...), "locked memory", "ulimit -l")

	disk := rig.Dial(t, urlOf(device, address, 0), initiator.Options{})
	io := rig.StartLoad(t, disk, 4, 16*kib)
	io.Advance(t, 4)
	guest.Peers(t, `rdma link delete lab_rdma`)
	restore := sync.OnceFunc(func() { guest.Peers(t, `rdma link add lab_rdma type "$LAB_RDMA" netdev lab0`) })
	defer restore()
	wantText(t, info(address), "no RDMA device", "rdma link add")

	// Both ends find the device again.
	restore()
	io.Advance(t, 8)
	io.Stop(t)
}

// The built-in provider leaves the target's data in the socket until it is polled. If siw had lent
// TCP the buffers, the later reads would overwrite the earlier ones' data there.
func TestGuestDataThatWaitsInTCPStaysIntact(t *testing.T) {
	const depth, size = 64, 64 * kib // Twice what a session may have in buffers.
	guest.Only(t, guest.SIW)
	memory, data := rig.Memory(t, depth*size), rig.Random(1, depth*size)
	put(t, memory, data)
	server := serve(t, device, rig.Disks(memory))
	queue, err := initiator.OpenQueue(t.Context(), server.URL(builtin, 0), len(data), rig.Options(t, initiator.Options{Depth: depth}))
	rig.Check(t, err)
	defer queue.Close()
	goal := commandsServed(server) + depth/2 + 1
	for offset := 0; offset < len(data); offset += size {
		queue.Submit(&initiator.Request{Op: initiator.OpRead, Offset: int64(offset), Data: queue.Memory()[offset:][:size]})
	}
	done := slices.Clone(queue.Poll())
	rig.Eventually(t, "the target has used a buffer again", func() bool { return commandsServed(server) >= goal })
	for len(done) < depth {
		more, err := queue.Wait(t.Context())
		rig.Check(t, err)
		done = append(done, more...)
	}
	rig.Same(t, "the reads", queue.Memory()[:len(data)], data)
}
