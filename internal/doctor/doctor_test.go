package doctor

import (
	"net"
	"regexp"
	"testing"
	"testing/fstest"
)

// TestDoctorNamesEachMissingPiece builds a machine up, one file at a time.
func TestDoctorNamesEachMissingPiece(t *testing.T) {
	const port = "sys/class/infiniband/mlx5_0/ports/1/"
	machine := fstest.MapFS{}
	for _, stage := range []struct{ file, text, want string }{
		{"proc", "", "modules: ib_uverbs is not loaded; run `modprobe rdma_ucm`"},
		{"sys/class/infiniband_verbs/abi_version", "6\n", "modules: rdma_ucm is not loaded"},
		{"sys/class/misc/rdma_cm/abi_version", "4\n", "modules: .*in a container"},
		{"dev/infiniband/rdma_cm", "", "device: no RDMA device.*rdma link add"},
		{port + "state", "1: DOWN\n", "port state: mlx5_0/1 is DOWN; check the cable"},
		{port + "state", "2: INIT\n", "port state: .*subnet manager"},
		{port + "state", "4: ACTIVE\n", "GID: no GID of mlx5_0/1 .*ip address add"},
	} {
		machine[stage.file] = &fstest.MapFile{Data: []byte(stage.text)}
		d := doctor{host: host{root: machine}}
		var findings []Finding
		if err := runSteps(d.steps(), func(f Finding) { findings = append(findings, f) }); err == nil || !regexp.MustCompile(stage.want).MatchString(err.Error()) {
			t.Errorf("with %s: %v; want %q\n%v", stage.file, err, stage.want, findings)
		}
	}
}

func TestDoctorFindsIPoIBByGID(t *testing.T) {
	port := rdmaPort{device: "mlx5_0", number: "1"}
	h := host{root: fstest.MapFS{port.dir() + "/gids/0": {Data: []byte("fe80:0000:0000:0000:0002:c903:0000:0001\n")}}}
	for last, want := range map[string]bool{"01": true, "02": false} {
		address, err := net.ParseMAC("80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:00:" + last)
		if got := h.serves(port, &net.Interface{Name: "ib0", HardwareAddr: address}); got != want || err != nil {
			t.Errorf("serves %v: %v, %v", address, got, err)
		}
	}
}
