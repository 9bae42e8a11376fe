// Package postgres takes snapshots of a busy PostgreSQL whose data and log are on two attached disks.
package postgres

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator/blockdev"
	"github.com/goiser/goiser/target/api"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
	"github.com/goiser/goiser/test/manage/jobs"
)

const (
	snapshots = 10
	// transactionsBetween is the least work that is done from one snapshot to the next.
	transactionsBetween = 200
	host                = "database"
)

var disks = []string{"data", "log"}

// mount attaches a disk and mounts it until the test ends. With format, it first makes the filesystem.
func mount(t *testing.T, site *jobs.Site, disk, dir string, format bool) {
	state := t.TempDir()
	iserInit := func(args ...string) string {
		cmd := rig.Command(t, "iser-init", args...)
		cmd.Env = append(cmd.Env, "STATE_DIRECTORY="+state)
		return succeeds(t, cmd)
	}
	device := iserInit("attach", "--frontend", "loop", "--initiator-name", jobs.Initiator(host), site.Export(t, host, disk))
	t.Cleanup(func() { iserInit("detach", "--force", device) })
	if format {
		rig.Run(t, "mkfs.ext4", "-q", device)
	}
	rig.Check(t, os.Mkdir(dir, 0o755))
	rig.Check(t, unix.Mount(device, dir, "ext4", 0, ""))
	t.Cleanup(func() { rig.Check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
}

func TestEachPairOfClonesRecovers(t *testing.T) {
	if err := blockdev.Frontend("loop").Check(); err != nil {
		guest.Missing(t, err.Error())
	}
	site := jobs.Serve(t, jobs.PlainTarget, rig.NewFilesystem(t, "xfs").Dir)
	site.AddHost(t, host)
	var committed [snapshots]int // Before each snapshot was asked for.
	if !t.Run("under pgbench", func(t *testing.T) { takeSnapshots(t, site, committed[:]) }) {
		return
	}
	for n, least := range committed {
		t.Run(fmt.Sprint("pair ", n), func(t *testing.T) {
			t.Parallel()
			db := newDatabase(t)
			for _, disk := range disks {
				clone := fmt.Sprint(disk, "-", n)
				site.Admin(t, "disk", "create", clone, "--from", fmt.Sprint(disk, "@", n))
				mount(t, site, clone, filepath.Join(db.root, disk), false)
			}
			checkRecovery(t, db, least)
		})
	}
}

func takeSnapshots(t *testing.T, site *jobs.Site, committed []int) {
	db := newDatabase(t)
	for _, disk := range disks {
		site.Admin(t, "disk", "create", disk, "--size", "256M")
		mount(t, site, disk, filepath.Join(db.root, disk), true)
	}
	db.create()
	db.start()
	succeeds(t, db.command("pgbench", "--initialize", "--quiet"))
	// Checkpoints keep the data disk as busy as the log, so that two snapshots of different instants would not fit.
	checkpoint := filepath.Join(db.root, "checkpoint.sql")
	rig.Check(t, os.WriteFile(checkpoint, []byte("CHECKPOINT;"), 0o644))
	load := rig.Start(t, db.command("pgbench", "--no-vacuum", "--client=4", "--time=600", "--builtin=tpcb-like@100", "--file="+checkpoint+"@1"))

	var pauses []time.Duration
	count := 0
	for n := range committed {
		wanted := count + transactionsBetween
		rig.Eventually(t, "pgbench goes on", func() bool {
			count = db.transactions()
			return count >= wanted
		})
		committed[n] = count
		taken := jobs.Ask[api.TakenSnapshots](t, site, "snapshot", "create", fmt.Sprint("data@", n), fmt.Sprint("log@", n))
		pauses = append(pauses, taken.Pause.Round(100*time.Microsecond))
	}
	if !load.Running() || load.Log() != "" {
		t.Errorf("pgbench was disturbed:\n%s", load.Log())
	}
	slices.Sort(pauses)
	t.Logf("over %d transactions, the snapshots held I/O for %v", count, pauses)
}

func checkRecovery(t *testing.T, db *database, committed int) {
	rig.Check(t, os.Remove(filepath.Join(db.dataDir(), "postmaster.pid")))
	server := db.start()
	if !strings.Contains(server.Log(), "automatic recovery in progress") {
		t.Error("PostgreSQL had nothing to recover, so the snapshot was not of a running one")
	}
	if count := db.transactions(); count < committed {
		t.Errorf("%d transactions were committed before the snapshot, and it has %d", committed, count)
	}
	sums := strings.Split(db.query(`SELECT (SELECT sum(abalance) FROM pgbench_accounts), (SELECT sum(tbalance) FROM pgbench_tellers),
		(SELECT sum(bbalance) FROM pgbench_branches), (SELECT sum(delta) FROM pgbench_history)`), "|")
	if len(sums) != 4 || sums[0] == "" || len(slices.Compact(slices.Clone(sums))) != 1 {
		t.Errorf("the sums of accounts, tellers, branches and history are %q", sums)
	}
	db.stop(server)
	succeeds(t, db.command("pg_checksums", "--check"))
}
