package test

import (
	"bytes"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/test/internal/rig"
)

// The reads go from the disk's memory to a socket that fills up, while another session changes their blocks.
func TestSlowReaderHoldsUpNoWriterAndSeesNoHalfWrite(t *testing.T) {
	const size, sector, reads = 1 << 20, 512, 24
	s := rig.Serve(t, rig.Disks(rig.Memory(t, size)))
	writer := rig.Dial(t, s.URL("iscsi", 0), initiator.Options{})
	reader := rig.Connect(t, s.Address)
	reader.Login(rig.InitiatorName, rig.TargetName, "MaxRecvDataSegmentLength=65536")
	write := func(value byte) {
		cdb := scsi.WriteSame16(0, size/sector, false)
		_, err := writer.Do(t.Context(), initiator.Command{CDB: cdb[:], Out: bytes.Repeat([]byte{value}, sector)})
		rig.Check(t, err)
	}
	for i := range byte(reads) {
		write(1 + i)
		reader.Send(reader.Command(0, scsi.Read(0, size/sector), iscsi.Reads, size), nil)
	}
	write(1 + reads)
	for i := range byte(reads) {
		data := reader.Finish(nil).Data
		if len(data) != size || data[0] <= i {
			t.Fatalf("read %d has %d bytes, which start with %.1x", i, len(data), data)
		}
		rig.Same(t, "a read", data, bytes.Repeat(data[:1], size))
	}
}

func TestSessionsMoveWhenTheCPUsChange(t *testing.T) {
	const size = 4 << 20
	s := rig.Serve(t, rig.Disks(rig.Memory(t, size), rig.Memory(t, size)))
	var disks []*initiator.Disk
	var loads []*rig.Load
	for lun, scheme := range []string{"iscsi", "iser+tcp"} {
		disk := rig.Dial(t, s.URL(scheme, lun), initiator.Options{})
		disks, loads = append(disks, disk), append(loads, rig.StartLoad(t, disk, 4, 4096, 256<<10))
	}
	for _, cpus := range [][]int{{0}, {0, 1}, nil, {1, 1}, nil} {
		s.Config.CPUs = cpus
		_, err := s.Reload(s.Config)
		rig.Check(t, err)
		for _, load := range loads {
			load.Advance(t, 100)
		}
	}
	for i, load := range loads {
		load.Stop(t)
		if n := disks[i].Stats().Reconnects; n > 0 {
			t.Errorf("session %d was lost %d times", i, n)
		}
	}
}
