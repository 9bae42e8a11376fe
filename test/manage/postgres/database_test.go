package postgres

import (
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

// programDir is where Debian 12 has PostgreSQL's programs.
const programDir = "/usr/lib/postgresql/15/bin"

// database is a PostgreSQL cluster. Its root has the mount points data and log, and its only socket.
type database struct {
	t     *testing.T
	root  string
	owner syscall.Credential // PostgreSQL does not run as root.
}

func newDatabase(t *testing.T) *database {
	guest.Need(t, filepath.Join(programDir, "postgres"))
	account, err := user.Lookup("postgres")
	rig.Check(t, err)
	uid, err := strconv.Atoi(account.Uid)
	rig.Check(t, err)
	gid, err := strconv.Atoi(account.Gid)
	rig.Check(t, err)
	db := &database{t: t, root: rig.MemoryDir(t), owner: syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}}
	db.own(db.root)
	return db
}

func (db *database) own(path string) {
	rig.Check(db.t, os.Chown(path, int(db.owner.Uid), int(db.owner.Gid)))
}

func (db *database) dataDir() string { return filepath.Join(db.root, "data/cluster") }

func (db *database) command(program string, args ...string) *exec.Cmd {
	cmd := rig.Command(db.t, filepath.Join(programDir, program), args...)
	cmd.Dir, cmd.SysProcAttr = db.root, &syscall.SysProcAttr{Credential: &db.owner}
	cmd.Env = []string{"PGDATA=" + db.dataDir(), "PGHOST=" + db.root, "LC_ALL=C"}
	return cmd
}

func succeeds(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	result := rig.Try(t, cmd)
	if result.Status != 0 {
		t.Fatalf("%s: %+v", cmd, result)
	}
	return strings.TrimSpace(result.Stdout)
}

func (db *database) create() {
	for _, disk := range disks {
		db.own(filepath.Join(db.root, disk))
	}
	succeeds(db.t, db.command("initdb", "--data-checksums", "--auth=trust", "--no-sync", "--wal-segsize=1", "--waldir="+db.root+"/log/wal"))
	// The link that initdb makes is absolute, so a clone would follow it to the original's log.
	link := filepath.Join(db.dataDir(), "pg_wal")
	rig.Check(db.t, os.Remove(link))
	rig.Check(db.t, os.Symlink("../../log/wal", link))
	rig.Run(db.t, "sync", "--file-system", db.root+"/data", db.root+"/log")
}

func (db *database) start() *rig.Process {
	server := rig.Start(db.t, db.command("postgres", "-k", db.root, "--listen_addresses=", "--shared_buffers=8MB", "--max_wal_size=32MB",
		"--log_checkpoints=off", "--recovery_init_sync_method=syncfs"))
	// If it were killed, it would leave its children and its shared memory behind.
	db.t.Cleanup(func() {
		if server.Running() {
			server.Signal(syscall.SIGQUIT)
			server.Wait()
		}
	})
	rig.Eventually(db.t, "PostgreSQL starts", func() bool {
		return !server.Running() || strings.Contains(server.Log(), "ready to accept connections")
	})
	return server
}

// stop shuts down cleanly, as pg_checksums needs.
func (db *database) stop(server *rig.Process) {
	server.Signal(syscall.SIGINT)
	if status := server.Wait(); status != 0 {
		db.t.Fatalf("PostgreSQL ended with status %d", status)
	}
}

func (db *database) query(sql string) string {
	return succeeds(db.t, db.command("psql", "--no-psqlrc", "--tuples-only", "--no-align", "--command", sql))
}

func (db *database) transactions() int {
	count, err := strconv.Atoi(db.query("SELECT count(*) FROM pgbench_history"))
	rig.Check(db.t, err)
	return count
}
