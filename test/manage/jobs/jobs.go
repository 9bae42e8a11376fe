package jobs

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"testing"

	"github.com/goiser/goiser/target/api"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	mib = 1 << 20
	// The seeds of the two contents that the jobs write.
	golden, later = 1, 2
	contentSize   = 8 * mib
)

// day is a site, and what the earlier jobs have left for the later ones.
type day struct {
	*Site
	used        func() int64
	base, clone string // URLs, for the hosts a and b.
}

// Run does the jobs in order, and stops at the first that fails. The function used returns the bytes
// that the pool's storage has given out.
func Run(t *testing.T, target Target, pool string, used func() int64) {
	d := &day{Site: Serve(t, target, pool), used: used}
	for _, job := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"provision a disk for one host", d.provision},
		{"ten clones share their space", d.cloneTenTimes},
		{"a backup host only reads", d.backUp},
		{"accidents are refused", d.refuseAccidents},
		{"share, revert and delete", d.shareAndRevert},
		{"two disks are taken at once", d.takeTwo},
		{"a disk grows", d.grow},
		{"a limit holds across sessions", d.limit},
		{"a busy session is found and ended", d.endSession},
		{"clones outlive their source, and all survives a crash", d.surviveCrash},
	} {
		if !t.Run(job.name, job.run) {
			return
		}
	}
}

func as(t testing.TB, host string, args ...string) *exec.Cmd {
	return rig.Command(t, "iser-init", append(args, "--initiator-name", Initiator(host))...)
}

func succeeds(t testing.TB, cmd *exec.Cmd) string {
	t.Helper()
	result := rig.Try(t, cmd)
	if result.Status != 0 {
		t.Fatalf("%s: exit status %d\n%s", cmd, result.Status, result.Stderr)
	}
	return result.Stdout
}

func fails(t testing.TB, cmd *exec.Cmd) {
	t.Helper()
	if rig.Try(t, cmd).Status == 0 {
		t.Errorf("%s has succeeded", cmd)
	}
}

func write(t testing.TB, host, url string, seed uint64) *exec.Cmd {
	return as(t, host, "copy", rig.File(t, contentSize, rig.Random(seed, contentSize)...), url)
}

func holds(t testing.TB, host, url string, seed uint64) {
	t.Helper()
	got := succeeds(t, as(t, host, "copy", "--length", fmt.Sprint(contentSize), url, "-"))
	rig.Same(t, url, []byte(got), rig.Random(seed, contentSize))
}

type diskInfo struct {
	NAA  string
	Size int64
}

func info(t testing.TB, host, url string) diskInfo {
	t.Helper()
	return decode[diskInfo](t, succeeds(t, as(t, host, "info", "--json", url)))
}

func (d *day) provision(t *testing.T) {
	for _, host := range []string{"a", "b", "backup"} {
		d.AddHost(t, host)
	}
	d.Admin(t, "disk", "create", "base", "--size", "32M")
	d.base = d.Export(t, "a", "base")
	succeeds(t, write(t, "a", d.base, golden))
	fails(t, as(t, "b", "info", d.base))
	fails(t, as(t, "stranger", "info", d.base))
}

func (d *day) cloneTenTimes(t *testing.T) {
	d.Admin(t, "snapshot", "create", "base@golden")
	succeeds(t, write(t, "a", d.base, later))
	before := d.used()
	for n := range 10 {
		d.Admin(t, "disk", "create", fmt.Sprint("vm", n), "--from", "base@golden")
	}
	if taken := d.used() - before; taken >= contentSize {
		t.Errorf("the clones took %d bytes", taken)
	}
	d.clone = d.Export(t, "b", "vm7")
	holds(t, "b", d.clone, golden)
	if naa := info(t, "b", d.clone).NAA; naa == info(t, "a", d.base).NAA {
		t.Errorf("the clone has the NAA of its source, %q", naa)
	}
}

func (d *day) backUp(t *testing.T) {
	live, snapshot := d.Export(t, "backup", "base", "--read-only"), d.Export(t, "backup", "base@golden")
	for url, seed := range map[string]uint64{live: later, snapshot: golden} {
		fails(t, write(t, "backup", url, 3))
		holds(t, "backup", url, seed)
	}
	if naa := info(t, "backup", snapshot).NAA; naa == info(t, "backup", live).NAA {
		t.Errorf("the snapshot has the NAA of its disk, %q", naa)
	}
	succeeds(t, write(t, "a", d.base, later))
}

func (d *day) refuseAccidents(t *testing.T) {
	d.Refuses(t, "shared", "export", "add", "base", "--host", "b")
	d.Refuses(t, "export", "disk", "delete", "base")
	d.Refuses(t, "export", "snapshot", "revert", "base@golden")
	d.Refuses(t, "export", "snapshot", "delete", "base@golden")
	d.Refuses(t, "base", "disk", "resize", "base", "--size", "1M")
	d.Refuses(t, "base", "disk", "create", "base", "--size", "1M")
	d.Refuses(t, "name", "disk", "create", "../x", "--size", "1M")
	d.Refuses(t, Initiator("a"), "host", "add", "twin", "--initiator", Initiator("a"))
	holds(t, "a", d.base, later)
}

func (d *day) shareAndRevert(t *testing.T) {
	first, second := d.Export(t, "a", "vm1", "--shared"), d.Export(t, "b", "vm1", "--shared")
	d.Admin(t, "snapshot", "create", "vm1@before")
	succeeds(t, write(t, "a", first, later))
	holds(t, "b", second, later)
	for _, host := range []string{"a", "b"} {
		d.Admin(t, "export", "remove", "vm1", "--host", host)
	}
	fails(t, as(t, "b", "info", second))
	d.Admin(t, "snapshot", "revert", "vm1@before")
	holds(t, "a", d.Export(t, "a", "vm1"), golden)
	d.Admin(t, "disk", "delete", "vm2")
	d.Refuses(t, "vm2", "disk", "show", "vm2")
}

func (d *day) takeTwo(t *testing.T) {
	taken := Ask[api.TakenSnapshots](t, d.Site, "snapshot", "create", "vm3@pair", "vm7@pair") // Only one of them is served.
	t.Logf("I/O was held for %v", taken.Pause)
	for _, snapshot := range []string{"vm3@pair", "vm7@pair"} {
		holds(t, "backup", d.Export(t, "backup", snapshot), golden)
	}
}

func (d *day) grow(t *testing.T) {
	d.Admin(t, "disk", "resize", "base", "--size", "64M")
	if size := info(t, "a", d.base).Size; size != 64*mib {
		t.Errorf("the host sees %d bytes", size)
	}
}

// limit has no lower bound but zero, since a busy machine may be slower than any limit.
func (d *day) limit(t *testing.T) {
	const limit = 200
	d.Admin(t, "disk", "limit", "vm7", "--iops", fmt.Sprint(limit))
	report := decode[struct{ IOPS float64 }](t, succeeds(t, as(t, "b", "bench", d.clone, "--jobs", "2", "--depth", "4", "--time", "2s", "--json")))
	if report.IOPS <= 0 || report.IOPS >= 1.75*limit {
		t.Errorf("two sessions got %.0f IOPS", report.IOPS)
	}
	d.Admin(t, "disk", "limit", "vm7", "--iops", "0")
}

func (d *day) endSession(t *testing.T) {
	type session struct {
		ID        json.Number
		Initiator string
		Reads     int
	}
	busyBeside := func(ended json.Number) (id json.Number) {
		rig.Eventually(t, "a busy session is listed", func() bool {
			sessions := Ask[[]session](t, d.Site, "session", "list")
			i := slices.IndexFunc(sessions, func(s session) bool { return s.Initiator == Initiator("a") && s.Reads > 100 && s.ID != ended })
			if i >= 0 {
				id = sessions[i].ID
			}
			return i >= 0
		})
		return id
	}
	bench := rig.Start(t, as(t, "a", "bench", d.base, "--depth", "1", "--time", "3m"))
	first := busyBeside("")
	d.Admin(t, "session", "end", first.String())
	busyBeside(first)
	if !bench.Running() {
		t.Error("the host's program did not outlast its session")
	}
}

func (d *day) surviveCrash(t *testing.T) {
	d.Admin(t, "export", "remove", "base@golden", "--host", "backup")
	d.Admin(t, "snapshot", "delete", "base@golden")
	before := info(t, "a", d.base)
	d.crash(t)
	// A server that starts goes on without storage that is slow, and serves it when it answers.
	for host, url := range map[string]string{"a": d.base, "b": d.clone} {
		rig.Eventually(t, "the disk is ready", func() bool { return rig.Try(t, as(t, host, "flush", url)).Status == 0 })
	}
	holds(t, "a", d.base, later)
	if after := info(t, "a", d.base); after != before {
		t.Errorf("the disk was %+v, and is %+v", before, after)
	}
	d.Admin(t, "snapshot", "create", "base@golden")
	d.Admin(t, "snapshot", "delete", "base@golden")
	for _, host := range []string{"a", "backup"} {
		d.Admin(t, "export", "remove", "base", "--host", host)
	}
	d.Admin(t, "disk", "delete", "base")
	d.Admin(t, "disk", "create", "base", "--size", "32M")
	holds(t, "b", d.clone, golden)
}

// RunFull checks that a pool which fill has filled refuses new images, warns, and recovers after drain.
func RunFull(t *testing.T, target Target, pool string, fill, drain func()) {
	s := Serve(t, target, pool)
	s.AddHost(t, "a")
	for _, disk := range []string{"kept", "spare"} {
		s.Admin(t, "disk", "create", disk, "--size", "32M")
	}
	url := s.Export(t, "a", "kept")
	succeeds(t, write(t, "a", url, golden))
	s.Admin(t, "snapshot", "create", "kept@before")
	warns := func() bool { return Ask[[]struct{ Warning string }](t, s, "pool", "list")[0].Warning != "" }

	fill()
	rig.Eventually(t, "the pool has a warning", warns)
	s.Refuses(t, "full", "disk", "create", "new", "--size", "32M")
	s.Refuses(t, "full", "disk", "create", "new", "--from", "kept@before")
	s.Refuses(t, "full", "snapshot", "create", "kept@new")
	s.Refuses(t, "new", "disk", "show", "new")
	holds(t, "a", url, golden)
	s.Admin(t, "disk", "delete", "spare")

	drain()
	rig.Eventually(t, "the warning goes", func() bool { return !warns() })
	s.Admin(t, "disk", "create", "new", "--from", "kept@before")
	s.Admin(t, "snapshot", "create", "kept@new")
	succeeds(t, write(t, "a", url, later))
}
