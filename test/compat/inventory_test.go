package compat

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target/api"
	"github.com/goiser/goiser/test/internal/rig"
)

// The fixture has a pool's folder, each kind of record, and each kind of change that a crash can interrupt.
func TestInventoryV1(t *testing.T) {
	dir, ctx := fixture(t, "inventory-v1"), t.Context()
	stateDir, pool := filepath.Join(dir, "server"), filepath.Join(dir, "pool")
	rig.ServeProcess(t, "--listen", "127.0.0.1:0", "--iqn", targetName, "--state-dir", stateDir, "--pool", pool, "null:1M")
	client := api.Local(stateDir)
	disk := func(name string) api.Disk {
		d, err := client.Disk(ctx, name)
		rig.Check(t, err)
		return d
	}
	isGone := func(name string) bool {
		_, err := os.Stat(filepath.Join(pool, name))
		return errors.Is(err, fs.ErrNotExist)
	}
	rig.Eventually(t, "the interrupted changes are whole or absent", func() bool {
		base := disk("base") // Its revert needs reflinks, which the test's folder may lack.
		return isGone("half-made.disk") && isGone("half-deleted.disk") && disk("growing").Size == 1024 &&
			(base.Health == "idle" || strings.Contains(base.Reason, `reverted to its snapshot "golden"`))
	})
	if vm := disk("vm1"); vm.From != "base@golden" || vm.Limit != (api.Limit{IOPS: 5000, Bandwidth: 100 << 20}) || !vm.Exports[0].Shared {
		t.Errorf("the clone is %+v", vm)
	}
	host, err := client.Host(ctx, "host1")
	rig.Check(t, err)
	if host.Limit.IOPS != 9000 || len(host.Networks) != 1 || len(host.Exports) != 2 {
		t.Fatalf("the host is %+v", host)
	}
	for i, want := range []struct{ naa, secret, targetSecret string }{
		{"602a962d2d05cdbfb0e52110756c9750", "an-example-secret", "another-example-secret"},
		{"6021c66c381ce9d61d5afe76060cbdcb", "a-previous-secret", "another-previous-secret"},
	} {
		export, block := host.Exports[i], make([]byte, 512)
		attached := rig.Dial(t, export.URLs[0], initiator.Options{
			InitiatorName: host1, CHAP: initiator.Credentials{User: "host1", Secret: want.secret}, TargetCHAP: initiator.Credentials{User: "vms", Secret: want.targetSecret},
		})
		_, err := attached.ReadAt(block, 0)
		if info := attached.Info(); err != nil || !strings.HasPrefix(string(block), "golden") || info.NAA != want.naa || int(export.LUN) != i+1 || info.ReadOnly != (i == 1) {
			t.Errorf("%+v is %+v, and reads as %.8q, %v", export, info, block, err)
		}
	}
}
