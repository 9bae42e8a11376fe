// Package compat opens files as earlier builds wrote them. Never edit what is in testdata: a new
// version of a format gets a new folder beside the old, and a test.
//
// The folder api has the exported API that `make api` compares with.
package compat

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	targetName = "iqn.2026-01.com.example:vms"
	host1      = "iqn.2026-01.com.example:host1"
)

// fixture returns a copy of a folder, which programs may change.
func fixture(t *testing.T, folder string) string {
	dir := t.TempDir()
	rig.Check(t, os.CopyFS(dir, os.DirFS(filepath.Join("testdata", folder))))
	return dir
}

// A disk's identity is stored under the name that check prints, so those are part of the format.
func TestConfigurationV1(t *testing.T) {
	got := rig.Run(t, "iser-target", "check", filepath.Join(fixture(t, "v1"), "target.toml"))
	for _, want := range []string{
		"LUN 0: /srv/example/vm0.img",
		"LUN 1: rbd:pool/image",
		"LUN 2: gotgt:file:/srv/example/vm2.img",
		"LUN 3: null:" + targetName + "/3",
	} {
		if !strings.Contains(got, targetName+" "+want+"\n") {
			t.Errorf("check lacks %q:\n%s", want, got)
		}
	}
}

func TestIdentityAndReservationsV1(t *testing.T) {
	server := rig.ServeProcess(t, "--listen", "127.0.0.1:0", "--iqn", targetName, "--state-dir", fixture(t, "v1/server"), "memory:1M")
	for isid, want := range map[[6]byte]error{
		{0x80, 0xa1, 0xb2, 0xc3, 0xd4, 0xe5}: nil,
		{0x80, 0xa1, 0xb2, 0xc3, 0xd4, 0xe6}: initiator.ErrReservationConflict,
	} {
		disk, err := initiator.Dial(t.Context(), server.URL("iscsi"), initiator.Options{InitiatorName: host1, ISID: isid})
		rig.Check(t, err)
		defer disk.Close()
		if info := disk.Info(); info.Serial != "bb46c500a21140d46fc7" || info.NAA != "602ee853d66bbb46c500a21140d46fc7" {
			t.Errorf("the serial is %q and the NAA %q", info.Serial, info.NAA)
		}
		if _, err := disk.WriteAt(make([]byte, 512), 0); !errors.Is(err, want) {
			t.Errorf("a write from %x gives %v, want %v", isid, err, want)
		}
		status, err := disk.Reservations().Status(t.Context())
		rig.Check(t, err)
		if held := (initiator.Reservation{Key: 0xa1, Type: scsi.WriteExclusive}); status.Reservation != held ||
			!slices.Equal(status.Keys, []uint64{0xa1, 0xfedcba9876543210}) {
			t.Errorf("the reservations are %+v", status)
		}
	}
}

// list shows no record that lacks a device, but it reads each, strictly.
func TestAttachRecordV1(t *testing.T) {
	dir := fixture(t, "v1/client")
	list := func() rig.Result {
		cmd := rig.Command(t, "iser-init", "list")
		cmd.Env = append(cmd.Env, "STATE_DIRECTORY="+dir)
		return rig.Try(t, cmd)
	}
	if result := list(); result.Status != 0 {
		t.Errorf("list gives %+v", result)
	}
	path := filepath.Join(dir, "attach", "vm0", "record.json")
	rig.Check(t, os.Truncate(path, 100))
	if result := list(); result.Status != 1 || !strings.Contains(result.Stderr, path) {
		t.Errorf("list does not read the record at its old place: %+v", result)
	}
}

func TestInitiatorNameV1(t *testing.T) {
	// open-iscsi's name comes first, so the test runs itself again where that is hidden.
	const systemName = "/etc/iscsi/initiatorname.iscsi"
	if text, _ := os.ReadFile(systemName); len(text) > 0 {
		guest.NeedRoot(t)
		rig.Run(t, "unshare", "--mount", "sh", "-c", `mount --bind /dev/null "$0" && exec "$@"`, systemName, os.Args[0], "-test.run=^"+t.Name()+"$")
		return
	}
	if name, err := initiator.DefaultName(fixture(t, "v1/client")); name != "iqn.2026-01.com.example:kept" {
		t.Errorf("the name is %q, %v", name, err)
	}
}
