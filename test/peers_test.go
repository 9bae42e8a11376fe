package test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestOursToOurs(t *testing.T) {
	file := rig.File(t, 64*mib)
	process := rig.ServeProcess(t, "--listen", "127.0.0.1:0", file)
	eachTCPTransport(t, func(t *testing.T, over transport) { roundTrip(t, process.URL(over), file) })
}

func TestOursToTGT(t *testing.T) {
	file := rig.File(t, 64*mib)
	tgt := rig.ServeTGT(t, file)
	set := func(key, value string) {
		tgt.Admin("--op", "update", "--mode", "target", "--tid", "1", "-n", key, "-v", value)
	}
	wantText(t, rig.Run(t, "iser-init", "discover", "iscsi://"+tgt.Address), tgt.Address+",1 "+rig.TargetName)
	roundTrip(t, tgt.URL, file)

	t.Run("iSER is refused, with no fall-back", func(t *testing.T) {
		wantText(t, refusal(t, rig.Command(t, "iser-init", "info", urlOf(builtin, tgt.Address, 1))), "iscsi://")
	})
	t.Run("digests and unsolicited data", func(t *testing.T) {
		set("HeaderDigest", "CRC32C")
		set("DataDigest", "CRC32C")
		set("InitialR2T", "No")
		roundTrip(t, tgt.URL+"?header_digest=crc32c&data_digest=crc32c", file)
		set("HeaderDigest", "None")
		set("DataDigest", "None")
	})
	t.Run("mutual CHAP and solicited data", func(t *testing.T) {
		set("ImmediateData", "No")
		set("InitialR2T", "Yes")
		for _, c := range []target.Credentials{userSecret, targetSecret} {
			tgt.Admin("--op", "new", "--mode", "account", "--user", c.User, "--password", c.Secret)
		}
		tgt.Admin("--op", "bind", "--mode", "account", "--tid", "1", "--user", userSecret.User)
		tgt.Admin("--op", "bind", "--mode", "account", "--tid", "1", "--user", targetSecret.User, "--outgoing")
		roundTrip(t, withSecrets(tgt.URL), file)
	})
}

// withSecrets puts both pairs of credentials into a URL.
func withSecrets(url string) string {
	return strings.Replace(url, "://", "://"+userSecret.User+"%"+userSecret.Secret+"@", 1) +
		"?target_user=" + targetSecret.User + "&target_password=" + targetSecret.Secret
}

func TestOursToGotgt(t *testing.T) {
	file := rig.File(t, 64*mib)
	gotgt := rig.ServeGotgt(t, file)
	roundTrip(t, gotgt.URL, file, gotgt.Inside...)
}

func TestQEMU(t *testing.T) {
	const size = 32 * mib
	memory := rig.Memory(t, size)
	config := rig.Disks(memory, rig.Memory(t, size), rig.Memory(t, size))
	config.Targets[0].Disks[1].BlockSize = 4096
	config.Targets[0].Disks[2].ReadOnly = true
	server := rig.Serve(t, config)
	url := server.URL(tcp, 0)
	image := append(rig.Random(1, 3*mib), append(make([]byte, 9*mib), rig.Random(2, mib)...)...)
	source := rig.File(t, size, image...)
	image = append(image, make([]byte, size-len(image))...)

	t.Run("convert zeroes what the image leaves out", func(t *testing.T) {
		put(t, memory, rig.Random(3, size))
		rig.Run(t, "qemu-img", "convert", "-n", "-W", "-m", "16", "-f", "raw", "-O", "raw", source, url)
		rig.Same(t, "the disk", contents(t, memory, 0, size), image)
		equal(t, "allocated bytes", allocated(t, memory), 4*mib)
	})
	t.Run("map", func(t *testing.T) {
		var extents []struct {
			Length int
			Data   bool
		}
		rig.Check(t, json.Unmarshal([]byte(rig.Run(t, "qemu-img", "map", "-f", "raw", "--output=json", url)), &extents))
		equal(t, "extents", fmt.Sprint(extents), fmt.Sprintf("[{%d true} {%d false} {%d true} {%d false}]", 3*mib, 9*mib, mib, 19*mib))
	})
	t.Run("qcow2 on 4096-byte blocks", func(t *testing.T) {
		back := filepath.Join(t.TempDir(), "back")
		rig.Run(t, "qemu-img", "convert", "-f", "raw", "-O", "qcow2", url, server.URL(tcp, 1))
		rig.Run(t, "qemu-img", "check", "-f", "qcow2", server.URL(tcp, 1))
		rig.Run(t, "qemu-img", "convert", "-f", "qcow2", "-O", "raw", server.URL(tcp, 1), back)
		got, err := os.ReadFile(back)
		rig.Check(t, err)
		rig.Same(t, "the image", got, image)
	})
	t.Run("qemu-io", func(t *testing.T) {
		output := rig.Run(t, "qemu-io", "-d", "unmap", "--image-opts",
			"driver=iscsi,transport=tcp,header-digest=crc32c,portal="+server.Address+",target="+rig.TargetName,
			"-c", "write -P 0xa5 0 8M", "-c", "write -f -P 7 1000 3000", "-c", "write -z 1M 1M", "-c", "discard 4M 2M", "-c", "flush",
			"-c", "read -P 0xa5 0 1000", "-c", "read -P 7 1000 3000", "-c", "read -P 0 1M 1M", "-c", "read -P 0 4M 2M", "-c", "read -P 0xa5 6M 2M")
		equal(t, "reads in "+output, strings.Count(output, "read "), 5)
		rig.Same(t, "the discarded range", contents(t, memory, 4*mib, 2*mib), make([]byte, 2*mib))
	})
	t.Run("read-only", func(t *testing.T) {
		wantText(t, rig.Try(t, rig.Command(t, "qemu-io", "-f", "raw", server.URL(tcp, 2), "-c", "write 0 4k")).Stderr, "write protected")
		rig.Run(t, "qemu-io", "-r", "-f", "raw", server.URL(tcp, 2), "-c", "read -P 0 0 4k")
	})
	t.Run("mutual CHAP", func(t *testing.T) {
		server.Config.Targets[0].Access = []target.Rule{{CHAP: userSecret, MutualCHAP: targetSecret}}
		_, err := server.Reload(server.Config)
		rig.Check(t, err)
		rig.Run(t, "qemu-io", "-f", "raw", withSecrets(url), "-c", "write -P 9 0 512")
		equal(t, "the first byte", contents(t, memory, 0, 1)[0], 9)
		wantText(t, rig.Try(t, rig.Command(t, "qemu-img", "info", url)).Stderr, "Authentication failure")
	})
}

// QEMU fails its guest's I/O on an unexpected status, and reconnects when it is confused.
func TestLUNsComeAndGoUnderIO(t *testing.T) {
	eachTransport(t, func(t *testing.T, over transport) {
		config := rig.Disks(rig.Memory(t, 32*mib))
		config.Targets[0].Disks[0].LUN = 138
		server := serve(t, over, config)
		disk := rig.Dial(t, server.URL(over, 138), initiator.Options{})
		io := rig.StartLoad(t, disk, 8, 4*kib, 128*kib)
		var qemu *rig.Process
		if over == tcp {
			qemu = rig.Start(t, rig.Command(t, "qemu-img", "bench", "-f", "raw", "-w", "-c", "4000", "-d", "32", "-s", "4k", "-o", "12M", server.URL(tcp, 138)))
			rig.Eventually(t, "QEMU logs in", func() bool { return len(server.Status().Sessions) == 2 || !qemu.Running() })
		}

		all := config.Targets[0].Disks
		for lun := range uint16(50) {
			all = append(all, target.Disk{LUN: lun, Name: fmt.Sprint("other", lun), Backend: rig.Memory(t, mib)})
		}
		for step := 1; step <= 100; step++ {
			server.Config.Targets[0].Disks = all[:1+min(step, 100-step)]
			_, err := server.Reload(server.Config)
			rig.Check(t, err)
			io.Advance(t, 1)
		}
		io.Stop(t)
		equal(t, "reconnects", reconnects(disk), 0)
		if qemu != nil {
			equal(t, "QEMU's exit status", qemu.Wait(), 0)
		}
	})
}
