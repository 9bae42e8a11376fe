// Package boot starts GRUB from one of our disks, through Debian's iPXE in QEMU.
package boot

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	targetName = "iqn.2026-01.test.lab:Boot"
	// gateway is where a machine on QEMU's user network finds this one's loopback address.
	gateway = "10.0.2.2"
)

// This boot has all that iPXE can do in a login: a redirect, mutual CHAP and a high LUN.
func TestSeaBIOS(t *testing.T) {
	payload := rig.Random(1, 256<<10)
	image := bootableDisk(t, payload)
	access := []target.Rule{{
		CHAP:       target.Credentials{User: "host", Secret: "the-hosts-secret"},
		MutualCHAP: target.Credentials{User: "disk", Secret: "the-disks-secret"},
	}}
	home := serve(t, image, 300, access)
	front := rig.Serve(t, target.Config{Targets: []target.Target{{Name: targetName, Access: access, Redirect: fmt.Sprint(gateway, ":", port(home))}}})
	script := "set username host\nset password the-hosts-secret\nset reverse-username disk\nset reverse-password the-disks-secret\n"
	console := boot(t, script+sanboot(front, 300), "-device", "virtio-net-pci,netdev=net,bootindex=0")
	checkBoot(t, home, console, image, payload, "pc")
}

func serve(t *testing.T, image string, lun uint16, access []target.Rule) *rig.Server {
	file, err := backend.OpenFile(image, backend.FileOptions{})
	rig.Check(t, err)
	t.Cleanup(func() { file.Close() })
	return rig.Serve(t, target.Config{Targets: []target.Target{{Name: targetName, Access: access, Disks: []target.Disk{{LUN: lun, Backend: file}}}}})
}

func port(server *rig.Server) uint16 { return netip.MustParseAddrPort(server.Address).Port() }

func sanboot(server *rig.Server, lun uint16) string {
	return fmt.Sprintf("sanboot iscsi:%s::%d:%x:%s", gateway, port(server), lun, targetName)
}

// boot gives iPXE a script by DHCP, and returns the console once the machine has stopped, or iPXE has given up.
func boot(t *testing.T, script string, options ...string) string {
	const gaveUp = "the boot has failed"
	dir := t.TempDir()
	write(t, dir+"/boot.ipxe", []byte("#!ipxe\n"+script+" ||\necho "+gaveUp+"\n"))
	write(t, dir+"/console", nil)
	machine := rig.Start(t, rig.Command(t, "qemu-system-x86_64", append(options,
		"-accel", "tcg", "-m", "256", "-nodefaults", "-nographic", "-no-reboot", "-serial", "file:"+dir+"/console",
		"-netdev", "user,id=net,bootfile=boot.ipxe,tftp="+dir)...))
	var console string
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the console:\n%s", strings.ReplaceAll(console, "\x1b", "^["))
		}
	})
	// Each line may take as long as any other wait, since the machine is emulated.
	for running := true; running && !strings.Contains(console, gaveUp); {
		rig.Eventually(t, "the machine prints more, or stops", func() bool {
			before := console
			running = machine.Running()
			console = string(read(t, dir+"/console"))
			return !running || console != before
		})
	}
	return console
}

// checkBoot checks that GRUB has read and written the disk, and that the target saw nothing wrong.
func checkBoot(t *testing.T, server *rig.Server, console, image string, payload []byte, platform string) {
	t.Helper()
	if !strings.Contains(console, fmt.Sprintf("%x", sha256.Sum256(payload))) {
		t.Fatal("GRUB has not printed the payload's checksum")
	}
	if saved := rig.Run(t, "mtype", "-i", partitionOf(image), "::grubenv"); !strings.Contains(saved, "\nbooted="+platform+"\n") {
		t.Errorf("GRUB has not saved its variable:\n%s", saved)
	}
	if strings.Contains(server.Log.String(), "command refused") {
		t.Error("the target has refused a command")
	}
}
