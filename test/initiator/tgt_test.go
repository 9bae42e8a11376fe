package initiator_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestTGT(t *testing.T) {
	tgt := rig.ServeTGT(t, rig.File(t, diskSize))
	update := func(args ...string) { tgt.Admin(append([]string{"--op", "update", "--tid", "1"}, args...)...) }
	exercise := func(t *testing.T, url string, options initiator.Options) *initiator.Disk {
		disk, data := dial(t, url, options), rig.Random(1, 3<<20+5)
		write(t, disk, data)
		rig.Check(t, disk.WriteZeroes(t.Context(), 100, 1<<20))
		clear(data[100:][:1<<20])
		rig.Check(t, disk.Sync(t.Context()))
		wantBytes(t, disk, data)
		return disk
	}

	t.Run("plain", func(t *testing.T) {
		disk := exercise(t, tgt.URL, initiator.Options{})
		rig.Check(t, disk.Reset(t.Context(), initiator.ResetLUN))
		rig.Check(t, disk.Reservations().Register(t.Context(), 7, false))
		if status, err := disk.Reservations().Status(t.Context()); err != nil || len(status.Keys) != 1 {
			t.Errorf("the status is %+v, %v", status, err)
		}
		if targets, err := initiator.Discover(t.Context(), tgt.URL, initiator.Options{}); err != nil || len(targets) != 1 || targets[0].Name != rig.TargetName {
			t.Errorf("discovery gave %+v, %v", targets, err)
		}
	})
	t.Run("mistakes", func(t *testing.T) {
		for url, want := range map[string]error{
			strings.TrimSuffix(tgt.URL, "1") + "0":            initiator.ErrNoLUN,
			tgt.URL + "2":                                     initiator.ErrNoLUN,
			strings.Replace(tgt.URL, "iqn.", "iqn.wrong.", 1): initiator.ErrNoTarget,
		} {
			if _, err := initiator.Dial(t.Context(), url, initiator.Options{}); !errors.Is(err, want) {
				t.Errorf("%s gave %v", url, err)
			}
		}
	})
	t.Run("failover", func(t *testing.T) { failOverAndBack(t, tgt.Address, tgt.URL, tgt.URL) })
	t.Run("thin with digests", func(t *testing.T) {
		update("--mode", "logicalunit", "--lun", "1", "--params", "thin_provisioning=1")
		update("--mode", "target", "-n", "HeaderDigest", "-v", "CRC32C")
		update("--mode", "target", "-n", "DataDigest", "-v", "CRC32C")
		disk := exercise(t, tgt.URL+"?header_digest=crc32c&data_digest=crc32c", initiator.Options{})
		rig.Check(t, disk.Discard(t.Context(), 0, diskSize))
		wantBytes(t, disk, make([]byte, 4096))
	})
	t.Run("mutual CHAP", func(t *testing.T) {
		options := initiator.Options{
			CHAP:       initiator.Credentials{User: "alice", Secret: "secret of alice"},
			TargetCHAP: initiator.Credentials{User: "bob", Secret: "secret of bob"},
		}
		for _, c := range []initiator.Credentials{options.CHAP, options.TargetCHAP} {
			tgt.Admin("--op", "new", "--mode", "account", "--user", c.User, "--password", c.Secret)
		}
		tgt.Admin("--op", "bind", "--mode", "account", "--tid", "1", "--user", "alice")
		tgt.Admin("--op", "bind", "--mode", "account", "--tid", "1", "--user", "bob", "--outgoing")
		exercise(t, tgt.URL, options)
		if _, err := initiator.Dial(t.Context(), tgt.URL+"?auth=sha-256", options); err == nil || !strings.Contains(err.Error(), "auth=md5") {
			t.Errorf("SHA-256 gave %v", err)
		}
		if _, err := initiator.Dial(t.Context(), tgt.URL, initiator.Options{}); !errors.Is(err, initiator.ErrAuthentication) {
			t.Errorf("no credentials gave %v", err)
		}
	})
}
