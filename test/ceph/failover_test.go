//go:build ceph

package ceph

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator/blockdev"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

// fioJob is what fio reports of a job.
type fioJob struct {
	Read, Write struct {
		IOPS    float64
		Latency struct{ Max time.Duration } `json:"lat_ns"`
	}
}

// startFio returns a function that waits for the job, which must succeed.
func startFio(t testing.TB, args ...string) (wait func() fioJob) {
	t.Helper()
	output := filepath.Join(t.TempDir(), "fio.json")
	p := rig.Start(t, rig.Command(t, "fio", append([]string{
		"--name=job", "--bs=4k", "--direct=1", "--verify_state_save=0", "--output-format=json", "--output=" + output,
	}, args...)...))
	return func() fioJob {
		t.Helper()
		status := p.Wait()
		text, err := os.ReadFile(output)
		var report struct{ Jobs []fioJob }
		if status != 0 || err != nil || json.Unmarshal(text, &report) != nil || len(report.Jobs) != 1 {
			t.Fatalf("fio %q: exit status %d, %v\n%s", args, status, err, text)
		}
		return report.Jobs[0]
	}
}

// attach returns a block device with a path through each gateway, and a way to
// run iser-init beside it.
func attach(t *testing.T, a, b gateway) (device string, run func(...string) string) {
	state := t.TempDir()
	run = func(args ...string) string {
		t.Helper()
		cmd := rig.Command(t, "iser-init", args...)
		cmd.Env = append(cmd.Env, "STATE_DIRECTORY="+state)
		result := rig.Try(t, cmd)
		if result.Status != 0 {
			t.Fatalf("iser-init %q: %+v", args, result)
		}
		return strings.TrimSpace(result.Stdout)
	}
	device = run("attach", "--frontend", "loop", a.URL("iser+tcp"), b.URL("iser+tcp"))
	t.Cleanup(func() { run("detach", "--force", device) })
	return device, run
}

func writesDone(t *testing.T, device string) int {
	const writesField = 4
	stat, err := os.ReadFile(filepath.Join("/sys/block", filepath.Base(device), "stat"))
	rig.Check(t, err)
	n, err := strconv.Atoi(strings.Fields(string(stat))[writesField])
	rig.Check(t, err)
	return n
}

func TestFailoverUnderVerifiedWrites(t *testing.T) {
	if err := blockdev.Frontend("loop").Check(); err != nil {
		guest.Missing(t, err.Error())
	}
	for name, fault := range map[string]syscall.Signal{"killed": syscall.SIGKILL, "frozen": syscall.SIGSTOP} {
		t.Run(name, func(t *testing.T) {
			const longestPause = 15 * time.Second
			image := newImage(t, "16M")
			first, second := serve(t, "rbd:"+image), serve(t, "rbd:"+image)
			device, iserInit := attach(t, first, second)
			iserInit("reservation", "register", device, "--key", "1")
			iserInit("reservation", "reserve", device, "--key", "1")
			first.login(t, "outsider").writes(conflict, 1)
			writes := func(pattern string, more ...string) func() fioJob {
				return startFio(t, append(more, "--filename="+device, "--ioengine=libaio", "--iodepth=16", "--rw=randwrite", "--size=2M",
					"--verify=pattern", "--verify_pattern=%o"+pattern, "--verify_fatal=1")...)
			}

			wait := writes("0x01", "--time_based", "--runtime=15", "--verify_backlog=128")
			rig.Eventually(t, "fio is under way", func() bool { return writesDone(t, device) > 200 })
			first.Signal(fault)
			job := wait()
			pause := max(job.Read.Latency.Max, job.Write.Latency.Max)
			t.Logf("I/O paused for %v", pause)
			if pause >= longestPause {
				t.Errorf("that is not under %v", longestPause)
			}

			// Whatever the first gateway still holds is now older than every block.
			writes("0x02")()
			if fault == syscall.SIGSTOP {
				first.Signal(syscall.SIGCONT)
			} else {
				first.Restart()
			}
			first.login(t, "outsider").seesActive(2)
			writes("0x02", "--verify_only")()
			second.login(t, "outsider").writes(conflict, 1)
		})
	}
}

// BenchmarkRandomReads sets 4 KiB reads at depth 32 through a gateway against
// fio's own rbd engine on the same image, in alternating rounds.
func BenchmarkRandomReads(b *testing.B) {
	const seconds = "3"
	image := newImage(b, "128M")
	direct := []string{"--ioengine=rbd", "--pool=" + pool, "--rbdname=" + filepath.Base(image), "--iodepth=32"}
	startFio(b, append(direct, "--rw=write", "--bs=1M")...)()
	url := serve(b, "rbd:"+image).URL("iser+tcp")
	var fio, ours float64
	for b.Loop() {
		fio += startFio(b, append(direct, "--rw=randread", "--time_based", "--runtime="+seconds)...)().Read.IOPS
		var report struct{ IOPS float64 }
		text := rig.Run(b, "iser-init", "bench", url, "--rw", "randread", "--bs", "4k", "--depth", "32", "--time", seconds+"s", "--json")
		rig.Check(b, json.Unmarshal([]byte(text), &report))
		ours += report.IOPS
	}
	b.ReportMetric(fio/float64(b.N), "fio-IOPS")
	b.ReportMetric(ours/float64(b.N), "gateway-IOPS")
	b.ReportMetric(100*ours/fio, "%-of-fio")
}
