package bench

import (
	"encoding/json"
	"flag"
	"fmt"
	"math"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/goiser/goiser/test/internal/rig"
)

var spdkTree = flag.String("spdk", "", "a built copy of SPDK, for BenchmarkOneCore to measure too")

const (
	targetCore, clientCore = "0", "1"
	memoryLUN, fileLUN     = 0, 1
)

// BenchmarkOneCore gives the target one core, and iser-init another. It measures iscsi and iser+tcp in
// turn, and SPDK's iSCSI target too if there is one.
func BenchmarkOneCore(b *testing.B) {
	address, disk := rig.FreeAddress(b), image(b)
	rig.Start(b, rig.Command(b, "taskset", "-c", targetCore, filepath.Join(rig.Programs(b), "iser-target"),
		"serve", "--listen", address, "--iqn", rig.TargetName, fmt.Sprint("memory:", imageSize), disk)).Line("")
	ours := fmt.Sprintf("://%s/%s/", address, rig.TargetName)
	rig.Run(b, "iser-init", "copy", disk, fmt.Sprint("iscsi", ours, memoryLUN))
	var peer *spdk
	if *spdkTree != "" {
		peer = serveSPDK(b, image(b))
	}
	rows := []row{
		{fileLUN, "randread", "4k", 32, 1}, {fileLUN, "randwrite", "4k", 32, 1}, {fileLUN, "randread", "4k", 1, 1},
		{fileLUN, "randread", "256k", 8, 1}, {fileLUN, "randwrite", "256k", 8, 1}, {memoryLUN, "randread", "256k", 8, 1},
		{fileLUN, "randread", "4k", 1, 4}, {fileLUN, "randread", "4k", 1, 64}, {fileLUN, "randread", "4k", 4, 64},
	}
	product, measured := 1.0, 0.0
	for _, r := range rows {
		b.Run(r.String(), func(b *testing.B) {
			var iscsi, iser, theirs []float64
			for range *rounds {
				iscsi, iser = append(iscsi, r.run(b, "iscsi"+ours)), append(iser, r.run(b, "iser+tcp"+ours))
				if peer != nil {
					theirs = append(theirs, peer.run(b, r))
				}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(func(i int) float64 { return iscsi[i] }), "IOPS")
			b.ReportMetric(median(func(i int) float64 { return iser[i] / iscsi[i] }), "iser+tcp/iscsi")
			if peer != nil {
				ratio := median(func(i int) float64 { return iscsi[i] / theirs[i] })
				product, measured = product*ratio, measured+1
				b.ReportMetric(ratio, "x-SPDK")
				b.ReportMetric(math.Pow(product, 1/measured), "mean-so-far")
			}
		})
	}
}

// row is one load of iser-init's.
type row struct {
	lun             int
	pattern, size   string
	depth, sessions int
}

func (r row) String() string {
	return fmt.Sprintf("%s-%s-%s-%dx%d", [...]string{"memory", "file"}[r.lun], r.pattern, r.size, r.sessions, r.depth)
}

// run takes a URL that lacks only its LUN, and returns I/Os per second.
func (r row) run(b *testing.B, url string) float64 {
	b.Helper()
	var report struct{ IOPS float64 }
	rig.Check(b, json.Unmarshal([]byte(rig.Run(b, "taskset", "-c", clientCore, filepath.Join(rig.Programs(b), "iser-init"),
		"bench", fmt.Sprint(url, r.lun), "--rw", r.pattern, "--bs", r.size, "--depth", strconv.Itoa(r.depth),
		"--jobs", strconv.Itoa(r.sessions), "--time", runTime.String(), "--destroy-data", "--json")), &report))
	return report.IOPS
}

// spdk is a running iscsi_tgt. It polls even when idle, so it is stopped between its runs.
type spdk struct {
	*rig.Process
	url string
}

func serveSPDK(b *testing.B, disk string) *spdk {
	b.Helper()
	const sector, settings = 512, `{"subsystems": [
	{"subsystem": "bdev", "config": [
		{"method": "bdev_malloc_create", "params": {"name": "m", "block_size": %[1]d, "num_blocks": %[2]d}},
		{"method": "bdev_aio_create", "params": {"name": "f", "block_size": %[1]d, "filename": %[3]q}}]},
	{"subsystem": "iscsi", "config": [
		{"method": "iscsi_set_options", "params": {"max_sessions": 80, "max_queue_depth": 128, "first_burst_length": 65536}},
		{"method": "iscsi_create_portal_group", "params": {"tag": 1, "portals": [{"host": %[4]q, "port": %[5]q}]}},
		{"method": "iscsi_create_initiator_group", "params": {"tag": 1, "initiators": ["ANY"], "netmasks": ["127.0.0.0/8"]}},
		{"method": "iscsi_create_target_node", "params": {"name": %[6]q, "alias_name": "bench", "disable_chap": true,
			"queue_depth": 128, "pg_ig_maps": [{"pg_tag": 1, "ig_tag": 1}],
			"luns": [{"lun_id": 0, "bdev_name": "m"}, {"lun_id": 1, "bdev_name": "f"}]}}]}]}`
	// SPDK knows only this address as loopback. On any other it sends without copies, which is slower there.
	const host = "127.0.0.1"
	listener, err := net.Listen("tcp", host+":0")
	rig.Check(b, err)
	address, dir := listener.Addr().String(), b.TempDir()
	rig.Check(b, listener.Close())
	port := strings.TrimPrefix(address, host+":")
	config := filepath.Join(dir, "config.json")
	rig.Check(b, os.WriteFile(config, fmt.Appendf(nil, settings, sector, imageSize/sector, disk, host, port, rig.TargetName), 0o600))
	cmd := rig.Command(b, filepath.Join(*spdkTree, "build/bin/iscsi_tgt"), "--no-huge", "--no-pci", "-s", "4096",
		"-m", "["+targetCore+"]", "-c", config, "-r", filepath.Join(dir, "rpc"))
	cmd.Env = append(cmd.Env, "LD_LIBRARY_PATH="+filepath.Join(*spdkTree, "build/lib"))
	s := &spdk{rig.Start(b, cmd), fmt.Sprintf("iscsi://%s/%s/", address, rig.TargetName)}
	rig.Eventually(b, "SPDK takes a copy of the image", func() bool {
		return rig.Try(b, rig.Command(b, "iser-init", "copy", disk, fmt.Sprint(s.url, memoryLUN))).Status == 0
	})
	rig.Freeze(b, s.PID())
	return s
}

func (s *spdk) run(b *testing.B, r row) float64 {
	b.Helper()
	s.Signal(syscall.SIGCONT)
	defer rig.Freeze(b, s.PID())
	return r.run(b, s.url)
}
