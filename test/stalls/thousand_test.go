package stalls

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	manyDisks     = 1000
	stalledWrites = 64
	healthyLUN    = manyDisks
)

// stallMany stalls many disks on three filesystems, each with a session whose writes wait. It calls
// beside before the stall and during it, and returns the most threads and memory that the server had.
func stallMany(t testing.TB, direct bool, beside func(s *targetProcess)) (threads, residentKiB int) {
	filesystems := []*rig.Filesystem{rig.NewFilesystem(t, "xfs"), rig.NewFilesystem(t, "ext4"), rig.NewFilesystem(t, "xfs")}
	var tables []string
	for lun := range manyDisks {
		path := rig.FileIn(t, filesystems[lun%len(filesystems)].Dir, fmt.Sprint(lun), mib)
		tables = append(tables, disk(lun, path, fmt.Sprint("direct = ", direct)))
	}
	tables = append(tables, disk(healthyLUN, rig.FileIn(t, rig.MemoryDir(t), "healthy", 64*mib)))
	s := startTargetProcess(t, tables...)
	var hosts []*rig.Peer
	for lun := range uint16(manyDisks) {
		hosts = append(hosts, s.login(fmt.Sprint("host", lun)))
		good(t, "a write before the stall", hosts[lun].Do(lun, writeCDB(0), 0, pageOf(0)))
	}
	beside(s)

	var thaws []func()
	for _, f := range filesystems {
		thaws = append(thaws, f.Freeze())
	}
	for lun, p := range hosts {
		for i := range stalledWrites {
			postWrite(p, uint16(lun), i, byte(lun+i))
		}
	}
	for _, p := range hosts {
		unanswered(p)
	}
	rig.Eventually(t, "every disk is stalled", func() bool {
		return !slices.ContainsFunc(s.status().Disks[:manyDisks], func(d target.DiskStatus) bool { return d.Health != target.HealthStalled })
	})
	beside(s)
	says(t, s.reload(append(tables, disk(healthyLUN+1, "memory:1M"))...), "added LUN")
	works(t, s.login("late"), healthyLUN+1)
	threads = s.kernelCounter("Threads")

	for _, thaw := range thaws {
		thaw()
	}
	for lun, p := range hosts {
		for range stalledWrites {
			good(t, "a write after the thaw", p.Finish(nil))
		}
		p.Attentions(uint16(lun))
		holds(t, p, uint16(lun), stalledWrites-1, byte(lun+stalledWrites-1))
	}
	return max(threads, s.kernelCounter("Threads")), s.kernelCounter("VmHWM")
}

func TestThousandStalledDisks(t *testing.T) {
	for _, direct := range []bool{false, true} {
		t.Run(fmt.Sprint("direct=", direct), func(t *testing.T) {
			threads, residentKiB := stallMany(t, direct, func(s *targetProcess) { works(t, s.login("healthy"), healthyLUN) })
			t.Logf("%d threads, %d MiB", threads, residentKiB>>10)
			if threads >= 1000 || residentKiB >= 1<<20 {
				t.Error("the server must stay under 1,000 threads and 1 GiB")
			}
		})
	}
}

// BenchmarkBesideStalledDisks gives the speed of a healthy disk during the stall, as a share of its
// speed before.
func BenchmarkBesideStalledDisks(b *testing.B) {
	patterns := []string{"randread", "randwrite"}
	iops := map[string][]float64{}
	threads, residentKiB := stallMany(b, false, func(s *targetProcess) {
		for _, scheme := range []string{"iscsi", "iser+tcp"} {
			for _, pattern := range patterns {
				url := fmt.Sprintf("%s://%s/%s/%d", scheme, s.address, rig.TargetName, healthyLUN)
				var result struct{ IOPS float64 }
				rig.Check(b, json.Unmarshal([]byte(rig.Run(b, "iser-init", "bench", url, "--json", "--time", "3s", "--depth", "32", "--rw", pattern, "--destroy-data")), &result))
				iops[scheme+"-"+pattern] = append(iops[scheme+"-"+pattern], result.IOPS)
			}
		}
	})
	for name, runs := range iops {
		b.ReportMetric(runs[1]/runs[0], name+"-share")
	}
	b.ReportMetric(float64(threads), "threads")
	b.ReportMetric(float64(residentKiB>>10), "MiB")
}
