package attach

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

// boot installs what the package does, and starts systemd with only the services that the recipe
// needs, and one that uses the filesystem across a crash of its server and then powers off.
const boot = `
	mount -t tmpfs run /run
	mount -t tmpfs units /etc/systemd/system
	mount -t tmpfs wants /lib/systemd/system/sysinit.target.wants
	mount -t tmpfs wants /lib/systemd/system/sockets.target.wants
	mount -t cgroup2 cgroups /sys/fs/cgroup
	ln -sf "$(command -v iser-init)" /usr/bin/iser-init
	cp "$ROOT/packaging/iser-attach@.service" /lib/systemd/system
	cp "$ROOT/packaging/60-iser-attach.rules" /lib/udev/rules.d
	systemctl enable iser-attach@data.service

	cat >/run/use <<-'USE'
		cp "$1" /srv/data/before
		systemctl kill --signal=KILL iser-attach@data
		dd if="$1" of=/srv/data/after conv=fsync
		until systemctl --quiet is-active iser-attach@data; do sleep 1; done
		cp "$1" /srv/data/unflushed
		iser-init list
	USE
	cat >/etc/systemd/system/use.service <<-UNIT
		[Unit]
		Wants=remote-fs.target systemd-udevd.service
		After=remote-fs.target srv-data.mount
		SuccessAction=poweroff
		FailureAction=poweroff
		[Service]
		Type=oneshot
		ExecStart=sh -e /run/use $BLOB
	UNIT
	mkdir /etc/systemd/system/service.d
	printf '[Service]\nStandardOutput=append:%s\n' "$LOG" >/etc/systemd/system/service.d/log.conf
	touch "$LOG.systemd"
	mount --bind "$LOG.systemd" /dev/console
	exec env -i container=test /lib/systemd/systemd --unit=use.service --log-target=console --log-color=no --show-status=no
`

// The test takes its configuration files from docs/attach.md.
func TestGuestBoot(t *testing.T) {
	guest.Inside(t)
	guest.Need(t, "/lib/systemd/systemd", "/lib/systemd/systemd-udevd")
	page, err := os.ReadFile(filepath.Join(guest.Root(t), "docs/attach.md"))
	rig.Check(t, err)
	recipe := regexp.MustCompile("(?s)## At boot\n.*?```sh\n(.*?)```.*?```\n(UUID=(\\S+).*?)```").FindStringSubmatch(string(page))
	if recipe == nil {
		t.Fatal("the page has no recipe")
	}
	const chap = "/etc/goiser/attach/data.chap"
	rig.Check(t, os.MkdirAll(filepath.Dir(chap), 0o700))
	for path, text := range map[string]string{"/etc/goiser/attach/data.conf": recipe[1], "/etc/fstab": recipe[2], chap: "alice\na-long-enough-secret\n"} {
		rig.Check(t, os.WriteFile(path, []byte(text), 0o600))
	}

	image, blob, log := rig.File(t, 16*mib), rig.Random(1, mib), filepath.Join(t.TempDir(), "log")
	rig.Run(t, "mkfs.ext4", "-qU", recipe[3], image)
	args := []string{"--iqn", "iqn.2026-01.example:data", "--chap-file", chap, image}
	for _, address := range []string{"10.0.0.1", "10.0.1.1"} {
		rig.Run(t, "ip", "address", "add", address+"/24", "dev", "lab0")
		args = append(args, "--listen", address+":3260")
	}
	rig.ServeProcess(t, args...)

	cmd := rig.Command(t, "unshare", "--pid", "--kill-child", "--mount-proc", "bash", "-ec", boot)
	cmd.Env = append(cmd.Env, "ROOT="+guest.Root(t), "LOG="+log, "BLOB="+rig.File(t, mib, blob...))
	setUp, _ := cmd.CombinedOutput() // Powering off ends it with a signal.
	console, _ := os.ReadFile(log + ".systemd")
	output, _ := os.ReadFile(log)
	t.Logf("%s%s%s", setUp, console, output)

	if !strings.Contains(string(output), "is resumed with ublk") {
		t.Error("the device was not resumed")
	}
	noUblkIsLeft(t)
	if state := rig.Run(t, "dumpe2fs", "-h", image); strings.Contains(state, "needs_recovery") {
		t.Error("the filesystem was not unmounted before its device went")
	}
	rig.Run(t, "e2fsck", "-fn", image)
	for _, name := range []string{"before", "after", "unflushed"} {
		rig.Same(t, name, []byte(rig.Run(t, "debugfs", "-R", "cat "+name, image)), blob)
	}
}
