package test

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

// The tests in this file are of what Linux and its tools make of our answers. Soft-RoCE lets one portal
// serve TCP and iSER.

// serveBoth starts a target for TCP and iSER, open to anybody unless it has rules.
func serveBoth(t *testing.T, config target.Config) *rig.Server {
	guest.Only(t, guest.RXE)
	config.Portals = []target.Portal{{Address: freeAddress(t, device)}}
	if config.Targets[0].Access == nil {
		config.Targets[0].Access = []target.Rule{{}}
	}
	return rig.Serve(t, config)
}

func TestGuestLinuxNumbersHighLUNsAsLIODoes(t *testing.T) {
	luns := []uint16{44, 256, 300, 511}
	config := rig.Disks()
	for _, lun := range luns {
		config.Targets[0].Disks = append(config.Targets[0].Disks, target.Disk{LUN: lun, Backend: rig.Memory(t, int64(lun)*block)})
	}
	server := serveBoth(t, config)
	for _, over := range []string{"iser", "tcp"} {
		t.Run(over, func(t *testing.T) {
			guest.Peers(t, `kernel_login "$@"`, rig.TargetName, portOf(server.Address), over)
			defer guest.Peers(t, `kernel_logout "$@"`, rig.TargetName, portOf(server.Address))
			for _, lun := range luns {
				var size string
				rig.Eventually(t, fmt.Sprint("Linux has a disk at LUN ", lun), func() bool {
					size = guest.Peers(t, `cat /sys/class/scsi_disk/*:"$1"/device/block/*/size || true`, fmt.Sprint(lun))
					return size != "" && size != "0"
				})
				equal(t, "its blocks", size, fmt.Sprint(lun))
			}
		})
	}
	equal(t, "warnings of an ordinary login", strings.Join(linesWith(server, "command refused"), ""), "")
}

func TestGuestOursToAHighLUNOfLIO(t *testing.T) {
	const name = "iqn.2026-01.test.lab:lio-300"
	guest.Only(t, guest.RXE)
	file, address := guestFile(t), freeAddress(t, device)
	guest.Peers(t, `lio_target "$@"`, name, file, portOf(address), "300")
	data := rig.Random(1, 4*kib)
	disk := rig.Dial(t, "iser://"+address+"/"+name+"/300", initiator.Options{})
	put(t, disk, data)
	rig.Check(t, disk.Reset(t.Context(), initiator.ResetLUN))
	stored, err := os.ReadFile(file)
	rig.Check(t, err)
	rig.Same(t, "LIO's file", stored[:len(data)], data)
}

func TestGuestOpenISCSIUsesWhatDiscoveryAndRedirectsGive(t *testing.T) {
	const name, auth = "iqn.2026-01.test.lab:Mixed-Case", "node.session.auth."
	guest.Only(t, guest.RXE)
	access := []target.Rule{{CHAP: userSecret, MutualCHAP: targetSecret}}
	home := rig.Serve(t, target.Config{
		Portals: []target.Portal{{Address: net.JoinHostPort(os.Getenv("LAB_IP6"), portOf(freeAddress(t, device)))}},
		Targets: []target.Target{{Name: name, Access: access, Disks: []target.Disk{{Backend: rig.Memory(t, mib)}}}},
	})
	front := serveBoth(t, target.Config{Targets: []target.Target{{Name: name, Access: access, Redirect: home.Address}}})
	for _, server := range []*rig.Server{front, home} {
		listed := guest.Peers(t, `start_iscsid; iscsiadm -m discovery -t sendtargets -p "$1" -o nonpersistent`, server.Address)
		equal(t, "the list", listed, server.Address+",1 "+name)
	}
	guest.Peers(t, `kernel_login "$1" "$2" tcp "${@:3}"`, name, portOf(front.Address), auth+"authmethod=CHAP",
		auth+"username="+userSecret.User, auth+"password="+userSecret.Secret,
		auth+"username_in="+targetSecret.User, auth+"password_in="+targetSecret.Secret)
	defer guest.Peers(t, `kernel_logout "$@"`, name, portOf(front.Address))
	equal(t, "sessions after the redirect", len(home.Status().Sessions), 1)
}

func TestGuestSMARTAndLogTools(t *testing.T) {
	server := serveBoth(t, rig.Disks(rig.Memory(t, 64*mib)))
	disk := kernelDisk(t, server.Address)
	guest.Peers(t, `dd if=/dev/zero of="$1" bs=1M count=3 oflag=direct; sg_dd if="$1" of=/dev/null blk_sgio=1 bs=512 count=4096`, disk)
	pages := guest.Peers(t, `sg_logs "$1" 2>&1; sg_logs -ll "$1" 2>&1; sg_logs -a "$1" 2>&1; sg_logs -A "$1" 2>&1`, disk)
	served := map[string]target.Traffic{}
	for _, traffic := range server.Status().Traffic {
		served[traffic.Operation] = traffic
	}
	wantText(t, pages, "number of logical blocks received = 6144\n", "Total bytes processed = 3145728", "Total uncorrected errors = 0",
		fmt.Sprintf("number of write commands = %d\n", served["write"].Commands),
		fmt.Sprintf("number of read commands = %d\n", served["read"].Commands),
		fmt.Sprintf("number of logical blocks transmitted = %d\n", served["read"].Bytes/block))

	var report struct {
		Health   struct{ Passed bool } `json:"smart_status"`
		Counters map[string]struct {
			Gigabytes string `json:"gigabytes_processed"`
		} `json:"scsi_error_counter_log"`
	}
	wantText(t, guest.Peers(t, `smartctl -a "$1"`, disk), "SMART Health Status: OK", "Error counter log")
	rig.Check(t, json.Unmarshal([]byte(guest.Peers(t, `smartctl -a --json "$1"`, disk)), &report))
	equal(t, "healthy", report.Health.Passed, true)
	equal(t, "gigabytes written", report.Counters["write"].Gigabytes, "0.003")
	equal(t, "warnings", strings.Join(linesWith(server, "command refused"), ""), "")
}
