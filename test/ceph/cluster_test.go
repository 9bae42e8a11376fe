//go:build ceph

// Package ceph tests RBD disks against a real cluster: one monitor, one manager and one
// OSD, on loopback, in a temporary folder. `make test-ceph` runs it.
package ceph

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/goiser/goiser/test/internal/rig"
)

const (
	pool = "disks"
	fsid = "5c0e7a52-6f1b-4d0c-9a57-3f1d2c6b8e10"

	// user has no more rights than the manual asks for.
	user = "gateway"

	clusterConfig = `[global]
fsid = %[1]s
mon_host = v2:%[2]s
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
ms_bind_msgr1 = false
keyring = %[3]s/keyring
run_dir = %[3]s
crash_dir = %[3]s
admin_socket =
log_file = /dev/null
mon_cluster_log_file = /dev/null
mon_data = %[3]s/mon
mon_data_avail_crit = 0
# The manager is there to report the pools' space, for which it needs none of its Python modules.
mgr_data = %[3]s/mgr
mgr_module_path = %[3]s/mgr
mgr_initial_modules =
mgr_stats_period = 1
mgr_tick_period = 1
osd_data = %[3]s/osd
osd_pool_default_size = 1
osd_crush_chooseleaf_type = 0
# A lone OSD that is paused past its read lease, which follows from this, may never serve again.
osd_heartbeat_grace = 600
osd_objectstore = bluestore
bluestore_block_size = 4G
`
)

// cluster is shared by all tests, each of which has images of its own.
var cluster struct {
	dir, config, monitor string
	osd                  *exec.Cmd
}

func TestMain(m *testing.M) {
	if err := withCluster(func() { m.Run() }); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func withCluster(use func()) error {
	dir, err := os.MkdirTemp("", "goiser-ceph")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	listener.Close()
	cluster.dir, cluster.monitor = dir, listener.Addr().String()
	cluster.config = filepath.Join(dir, "ceph.conf")
	if err := os.WriteFile(cluster.config, fmt.Appendf(nil, clusterConfig, fsid, cluster.monitor, dir), 0o600); err != nil {
		return err
	}
	if err := os.Setenv("CEPH_CONF", cluster.config); err != nil {
		return err
	}

	if err := script(`cd "$DIR"
		key() { ceph-authtool keyring --gen-key --name "$@"; }
		ceph-authtool --create-keyring keyring
		key mon. --cap mon 'allow *'
		key osd.0 --cap mon 'allow profile osd' --cap osd 'allow *'
		key mgr.a --cap mon 'allow profile mgr' --cap osd 'allow *'
		key client.admin --cap mon 'allow *' --cap osd 'allow *'
		key client.` + user + ` --cap mon 'profile rbd' --cap osd 'profile rbd pool=` + pool + `'
		key client.stranger --cap mon 'profile rbd' --cap osd 'profile rbd pool=other'
		monmaptool --create --fsid ` + fsid + ` --addv a '[v2:` + cluster.monitor + `]' monmap
		mkdir osd mgr
		ceph-mon --mkfs --id a --monmap monmap --keyring keyring`); err != nil {
		return err
	}
	monitor, err := daemon("ceph-mon", "--id", "a", "--public-addr", "v2:"+cluster.monitor)
	if err != nil {
		return err
	}
	defer stop(monitor)
	manager, err := daemon("ceph-mgr", "--id", "a")
	if err != nil {
		return err
	}
	defer stop(manager)
	if err := script(`ceph osd new ` + fsid + `
		ceph-osd --mkfs --id 0 --osd-uuid ` + fsid); err != nil {
		return err
	}
	if cluster.osd, err = daemon("ceph-osd", "--id", "0"); err != nil {
		return err
	}
	defer stop(cluster.osd)
	if err := script("ceph osd pool create " + pool + " 8; rbd pool init " + pool); err != nil {
		return err
	}
	use()
	return nil
}

func script(text string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 3*rig.Timeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, "bash", "-euc", text)
	cmd.Env, cmd.WaitDelay = append(cmd.Environ(), "DIR="+cluster.dir), rig.Timeout
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("cannot set up Ceph (%w); `make test-ceph` installs what is needed\n%s", err, output)
	}
	return nil
}

func daemon(program string, args ...string) (*exec.Cmd, error) {
	cmd := exec.Command(program, append(args, "--foreground")...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd, cmd.Start()
}

func stop(daemon *exec.Cmd) {
	_ = daemon.Process.Kill()
	_ = daemon.Wait()
}

// newImage returns the name, with its pool, of a new image.
func newImage(t testing.TB, size string, options ...string) string {
	t.Helper()
	name := pool + "/" + rand.Text()
	rig.Run(t, "rbd", append([]string{"create", "--size", size, name}, options...)...)
	return name
}
