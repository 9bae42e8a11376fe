// Package guides runs the commands of docs/guides as the pages have them, on machines that are shells
// in namespaces of their own.
//
// A block of commands starts with a comment such as "# On host1". A block that starts with
// "# On the server, in FILE" is written to that file. Each line of a block of the language "text" must
// be in the output of the commands before it. machine.sh has stand-ins for scp, systemctl and apt-get.
package guides

import (
	"slices"
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
)

const checkHeading = "Check that it worked"

// severalHosts follows the guide that most others start from.
func severalHosts(t *testing.T) *site {
	s := newNetwork(t, "host1", "host2")
	guest.Need(t, "mkfs.xfs")
	g := read(t, "several-hosts.md").without(checkHeading)
	if guest.Here() { // No test there takes a snapshot, and emulation is slow.
		g = g.without("Make room for the pool")
	}
	s.follow(g)
	return s
}

func TestFirstDisk(t *testing.T) {
	t.Parallel()
	newNetwork(t, "host1").follow(read(t, "first-disk.md").without("If you have RDMA"))
}

func TestSeveralHosts(t *testing.T) {
	t.Parallel()
	_, check := read(t, "several-hosts.md").cut(t, checkHeading)
	severalHosts(t).follow(check)
}

func TestBackup(t *testing.T) {
	t.Parallel()
	s := severalHosts(t)
	s.follow(read(t, "backup.md"))
	s.machine("host2").run(`grep "monday's work" report`)
	s.machine("server").run(`cmp /srv/pool/disks/restored.disk "$SITE/host2/root/data1-monday.img"`)
}

// The records are copied before the guide's other changes, which must then be repeated as its table says.
func TestRestoringOutdatedRecords(t *testing.T) {
	t.Parallel()
	s := severalHosts(t)
	server, host := s.machine("server"), s.machine("host1")
	snapshot, rest := read(t, "backup.md").cut(t, "Copy it to another machine")
	changes, rest := rest.cut(t, "Back up the server's records")
	save, rest := rest.cut(t, "Restore the server's records")
	restore, check := rest.cut(t, checkHeading)
	s.follow(slices.Concat(snapshot, save, changes, check, restore))

	host.run("iser-init detach --force data1; umount /mnt/data1")
	server.run(`iser-target export remove data1 --host host1
		iser-target export add data1 --host host1 | grep iser+tcp >data1.url; scp data1.url host1:/root/
		iser-target snapshot list | grep monday; iser-target snapshot delete data1@monday
		mv /srv/pool/disks/restored.disk restored.img; iser-target disk create restored --size 1G`)
	host.run(`iser-init attach --name data1 "$(<data1.url)" --initiator-name iqn.2026-01.com.example:host1 --chap-file /etc/goiser/host1.chap
		mount /dev/disk/by-id/goiser-data1 /mnt/data1; grep "monday's work" /mnt/data1/report`)
}

func TestGoldenImage(t *testing.T) {
	t.Parallel()
	guest.Need(t, "qemu-img", "qemu-system-x86_64")
	s := severalHosts(t)
	host := s.machine("host1")
	// The boot sector writes "!" to the serial port, and halts.
	host.run(`printf '\xba\xf8\x03\xb0!\xee\xf4\xeb\xfd' >boot; truncate -s 510 boot; printf '\x55\xaa' >>boot
		truncate -s 1M boot; qemu-img convert -f raw -O qcow2 boot golden.qcow2`)
	s.follow(read(t, "golden-image.md"))
	host.run(`until grep '!' vm1.log; do sleep 0.2; done`)
}

func TestChangingASecretUnderLoad(t *testing.T) {
	t.Parallel()
	s := severalHosts(t)
	host := s.machine("host1")
	host.run("start_load")
	s.follow(read(t, "changing-a-secret.md"))
	host.run("stop_load")
}

// The host's kernel may have no ublk, so the guest runs that part.
func TestUpgradingUnderLoad(t *testing.T) {
	t.Parallel()
	upgrade(t, read(t, "upgrading.md").without("With ublk"))
}

func upgrade(t *testing.T, g guide) *site {
	s := severalHosts(t)
	host := s.machine("host1")
	host.run("start_load")
	s.follow(g)
	host.run("stop_load")
	s.machine("server").run(`[[ /proc/$service/exe -ef $home/bin/iser-target ]]`)
	return s
}

// Where the kernel has no WireGuard, wg-quick uses wireguard-go.
func TestWireGuard(t *testing.T) {
	t.Parallel()
	guest.Need(t, "wg-quick", "wireguard-go")
	s := newNetwork(t, "host1")
	s.follow(read(t, "wireguard.md"))
	s.machine("server").run("grep --quiet confidential /srv/disk.img")
}

func TestSlowOrFailedDisk(t *testing.T) {
	t.Parallel()
	s := severalHosts(t)
	server, host := s.machine("server"), s.machine("host1")
	slow, rest := read(t, "slow-or-failed-disk.md").cut(t, "A disk is stalled")
	stalled, failed := rest.cut(t, "A disk has failed")
	host.run("start_load")
	s.follow(slow)

	// A test that fails must thaw the filesystem too, or the server would be stuck in it for ever.
	server.run(`trap 'fsfreeze --unfreeze /srv/pool || true; shut_down' EXIT; fsfreeze --freeze /srv/pool; await_health stalled`)
	s.follow(stalled)
	server.run("fsfreeze --unfreeze /srv/pool; await_health ready")
	host.run("stop_load; sync --file-system /mnt/data1")

	server.run("rm /srv/pool/disks/data1.disk; await_health failed")
	s.follow(failed)
}
