package admin

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

// serveImported serves what import makes of a file, after replacing one portal.
func serveImported(t *testing.T, file, portal, with string) {
	converted := filepath.Join(t.TempDir(), "target.toml")
	text := rig.Run(t, "iser-target", "import", file)
	if strings.Count(text, "listen = ") != 1 || !strings.Contains(text, `listen = "`+portal+`"`) {
		t.Fatalf("the portal is not %s:\n%s", portal, text)
	}
	rig.Check(t, os.WriteFile(converted, []byte(strings.ReplaceAll(text, portal, with)), 0o600))
	rig.ServeProcess(t, "--config", converted)
}

// look returns what an initiator recognises a disk by: its serial number, its longest NAA, its
// geometry, whether it is write protected, and its first byte.
func look(t *testing.T, address, name string, lun uint16) string {
	peer := rig.Connect(t, address)
	peer.Login(rig.InitiatorName, name)
	peer.Attentions(lun)
	ask := func(cdb scsi.CDB, length int) []byte {
		reply := peer.Do(lun, cdb, length, nil)
		if reply.Status != scsi.StatusGood {
			t.Fatalf("%s LUN %d: %v: %v", name, lun, cdb.Opcode(), reply.Sense)
		}
		return reply.Data
	}
	serial := ask(scsi.InquiryVPD(scsi.VPDSerialNumber, 255), 255)
	var naa []byte
	for list := ask(scsi.InquiryVPD(scsi.VPDDeviceIdentification, 1024), 1024)[4:]; len(list) >= 4; list = list[4+int(list[3]):] {
		const naaOfLogicalUnit = 0x03
		if list[1]&0x3f == naaOfLogicalUnit && int(list[3]) > len(naa) {
			naa = bytes.Clone(list[4 : 4+int(list[3])])
		}
	}
	capacity := bytes.Clone(ask(scsi.ReadCapacity10(), 8))
	protected := ask(scsi.ModeSense6(0x3f, 255), 255)[2]&0x80 != 0
	first := ask(scsi.Read(0, 1), int(capacity[6])<<8)[0]
	physicalExponent := ask(scsi.ReadCapacity16(32), 32)[13]
	return fmt.Sprintf("serial %q, NAA %x, capacity %x, physical exponent %d, protected %t, data %d",
		serial[4:4+int(serial[3])], naa, capacity, physicalExponent, protected, first)
}

func TestADiskFromTGTLooksTheSame(t *testing.T) {
	t.Parallel()
	const apple, backup, pear = "iqn.2026-01.test.lab:apple", "iqn.2026-01.test.lab:backup", "iqn.2026-01.test.lab:pear"
	guest.Need(t, "tgt-admin")
	tgt := rig.ServeTGT(t, rig.File(t, 1<<20))
	tgt.Admin("--op", "delete", "--mode", "target", "--tid", "1", "--force")
	file := filepath.Join(t.TempDir(), "targets.conf")
	var stores []any
	for n := range byte(5) {
		stores = append(stores, rig.File(t, int64(n+1)<<20, n+1))
	}
	device := strings.TrimSpace(rig.Run(t, "losetup", "--find", "--show", rig.File(t, 1<<20, 6)))
	t.Cleanup(func() { rig.Run(t, "losetup", "--detach", device) })
	stores = append(stores, device)
	rig.Check(t, os.WriteFile(file, fmt.Appendf(nil, `
<target `+pear+`>
	backing-store %[2]s
	backing-store %[1]s
	readonly 1
</target>
<target `+backup+`>
	<backing-store %[4]s>
		scsi_sn SN-42
		scsi_id My-Disk-0123456789abcdef0123456789ABCD
		readonly 1
		allow-in-use yes
	</backing-store>
</target>
<target `+apple+`>
	initiator-address 127.0.0.0/8
	<backing-store %[3]s>
		block-size 4096
	</backing-store>
	<backing-store %[4]s>
		lun 1
		scsi_sn SN-42
		scsi_id My-Disk-0123456789abcdef0123456789ABCD
	</backing-store>
	<backing-store %[5]s>
		lun 26
		lbppbe 1
	</backing-store>
	<backing-store %[6]s>
		lun 27
	</backing-store>
</target>
`, stores...), 0o600))
	tgt.Configure(file)

	lookAtAll := func(address string) (disks []string) {
		return []string{
			look(t, address, apple, 1), look(t, address, apple, 2), look(t, address, apple, 26), look(t, address, apple, 27),
			look(t, address, backup, 1), look(t, address, pear, 1), look(t, address, pear, 2),
		}
	}
	before := lookAtAll(tgt.Address)
	tgt.Kill()
	serveImported(t, file, "0.0.0.0:3260", tgt.Address)
	for i, after := range lookAtAll(tgt.Address) {
		t.Log(after)
		if after != before[i] {
			t.Errorf("tgt had %s", before[i])
		}
	}
}

func TestImportTakesBlockSizesFromLIOsDevice(t *testing.T) {
	t.Parallel()
	guest.NeedRoot(t)
	device := strings.TrimSpace(rig.Run(t, "losetup", "--find", "--show", "--sector-size", "4096", rig.File(t, 1<<20)))
	t.Cleanup(func() { rig.Run(t, "losetup", "--detach", device) })
	saved := fmt.Appendf(nil, `{"storage_objects": [{"plugin": "block", "name": "d", "dev": %q, "wwn": "1"}],
		"targets": [{"fabric": "iscsi", "wwn": %q, "tpgs": [{"tag": 1, "attributes": {"authentication": 0, "generate_node_acls": 1},
		"luns": [{"index": 0, "storage_object": "/backstores/block/d"}], "portals": [{"ip_address": "127.0.0.1"}]}]}]}`, device, rig.TargetName)
	text := rig.Run(t, "iser-target", "import", rig.File(t, int64(len(saved)), saved...))
	if !strings.Contains(text, ` block_size = "4096"`) || !strings.Contains(text, ` physical_block_size = "4096"`) {
		t.Errorf("the sizes are not the device's:\n%s", text)
	}
}

func TestInTheGuest(t *testing.T) {
	t.Parallel()
	guest.Run(t, guest.Options{}, "./test/admin", "^TestADiskFromLIO")
}

// The kernel's initiator sees the disk over iSER, before and after.
func TestADiskFromLIOLooksTheSame(t *testing.T) {
	addr, _ := guest.Inside(t)
	guest.Need(t, "targetctl")
	const name, port = "iqn.2026-01.test.lab:lio", "3261"
	file := filepath.Join(t.TempDir(), "saveconfig.json")
	look := func() string {
		return guest.Peers(t, `
			disk=$(kernel_login "$1" "$2" iser)
			cd "/sys/block/${disk##*/}"
			echo "$(tail -c +5 device/vpd_pg80 | tr -d '\0') $(<device/wwid) $(<size) $(<queue/physical_block_size) $(<ro) $(head -c 5 "$disk")"
			kernel_logout "$1" "$2"`, name, port)
	}
	guest.Peers(t, `
		echo hello >/dev/shm/lio && truncate -s 16M /dev/shm/lio
		lio_target "$1" /dev/shm/lio "$2"
		mkdir -p /etc/rtslib-fb-target # targetctl needs it, and only its service makes it
		targetctl save "$3"
		sed -i 's/"lab-3261"/"5f0c9a1e-77b2-4d38-a6e4-0b19c3d8f2a7"/' "$3" # as targetcli makes them
		targetctl restore "$3"`, name, port, file)
	before := look()
	guest.Peers(t, `targetctl clear`)
	portal := addr.String() + ":" + port
	serveImported(t, file, portal, portal)
	after := look()
	t.Log(after)
	if after != before || !strings.Contains(after, " naa.60014055f0c") || !strings.HasSuffix(after, " hello") {
		t.Errorf("LIO had %s", before)
	}
}
