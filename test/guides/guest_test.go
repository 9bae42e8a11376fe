package guides

import (
	"strings"
	"testing"
	"time"

	"github.com/goiser/goiser/test/internal/guest"
)

func TestInTheGuest(t *testing.T) {
	t.Parallel()
	guest.Run(t, guest.Options{Timeout: 8 * time.Minute}, "./test/guides", "^TestGuest")
}

// The two machines share the guest's one interface, so what both must do is done once.
func TestGuestFirstDiskOnSoftRoCE(t *testing.T) {
	guest.Peers(t, "modprobe -a ublk_drv ext4; rdma link delete lab_rdma; ip link set lab0 down; ip link set lab0 name eth0 up")
	t.Cleanup(func() { guest.Peers(t, "ip link set eth0 down; ip link set eth0 name lab0") })
	s := newSite(t)
	s.machines["both"] = s.addOnGuestNetwork("server")
	s.addOnGuestNetwork("host1")
	g := read(t, "first-disk.md")
	for i := range g {
		g[i].text = strings.ReplaceAll(g[i].text, "iser+tcp://", "iser://")
	}
	s.follow(g)
}

func TestGuestUpgradingWithUblk(t *testing.T) {
	guest.Peers(t, "modprobe -a ublk_drv veth bridge ext4")
	guest.Need(t, "jq")
	host := upgrade(t, read(t, "upgrading.md")).machine("host1")
	host.run(`[[ /proc/$(iser-init list --json | jq '.[0].pid')/exe -ef $home/bin/iser-init ]]`)
}

// This test comes last, because it leaves its daemons running until the guest ends.
func TestGuestMultipath(t *testing.T) {
	guest.Peers(t, "modprobe -a veth scsi_dh_alua dm_multipath dm_service_time iscsi_tcp sd_mod; ip address flush lab0")
	s := newSite(t)
	server, host := s.add("server"), s.addOnGuestNetwork("host1")
	s.connect(server, "eth0", host, "eth0")
	s.connect(server, "eth1", host, "eth1")
	server.run("ip address add 192.0.2.1/24 dev eth0; ip address add 198.51.100.1/24 dev eth1")
	host.run(`ip address add 192.0.2.2/24 dev eth0; ip address add 198.51.100.2/24 dev eth1
		tar -C "$LAB_MULTIPATH" -c lib sbin | tar -C / -x --keep-directory-symlink
		mkdir /run/lock; iscsid; /lib/systemd/systemd-udevd --daemon
		multipathd -d -s &
		until multipathd show daemon | grep idle; do sleep 0.5; done`)
	s.follow(read(t, "multipath.md"))
	host.run(`until (($(multipath -ll | grep -c "active ready running") == 2)); do sleep 1; done`)
}
