package migrate

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

func importText(t *testing.T, text string) (*Result, string) {
	t.Helper()
	result, err := Import("peer", text, nil)
	if err != nil {
		t.Fatal(err)
	}
	return result, strings.Join(result.Notes, "\n")
}

func TestWhatLIOsClientsSeeChangeIsNamed(t *testing.T) {
	file := filepath.Join(t.TempDir(), "disk")
	if err := os.WriteFile(file, make([]byte, 8192), 0o600); err != nil {
		t.Fatal(err)
	}
	result, notes := importText(t, fmt.Sprintf(`{
		"storage_objects": [{"plugin": "fileio", "name": "d", "dev": %q, "size": 4096, "alua_tpgs": [{"alua_access_state": 2}],
			"attributes": {"emulate_pr": 0, "emulate_caw": 0, "emulate_3pc": 0, "force_pr_aptpl": 1, "unmap_zeroes_data": 1}}],
		"targets": [{"fabric": "iscsi", "wwn": "iqn.2026-01.com.example:t", "tpgs": [{"tag": 3, "parameters": {"TargetAlias": "db"},
			"attributes": {"authentication": 0, "generate_node_acls": 1},
			"luns": [{"index": 0, "storage_object": "/backstores/fileio/d"}], "portals": [{"ip_address": "192.0.2.1"}]}]}]}`, file))
	for _, want := range []string{
		"grows from 4096 to 8192", "ALUA state", "emulate_pr", "emulate_caw", "emulate_3pc", "force_pr_aptpl", "unmap_zeroes_data",
		"tag changes from 3 to 1", `alias "db"`, "new identity",
	} {
		if !strings.Contains(notes, want) {
			t.Errorf("%q is missing from:\n%s", want, notes)
		}
	}
	if disk := result.Config.Targets[0].Disks[0]; disk.BlockSize != "512" || disk.PhysicalBlockSize != "512" {
		t.Errorf("the disk is %+v", disk)
	}
}

func TestATGTReaderSharesTheWritersDisk(t *testing.T) {
	result, notes := importText(t, `
		<target iqn.2026-01.com.example:backup>
			<backing-store /srv/db>
				readonly 1
			</backing-store>
			<backing-store /srv/own>
			</backing-store>
		</target>
		<target iqn.2026-01.com.example:db>
			backing-store /srv/db
		</target>`)
	reader, writer := result.Config.Targets[0], result.Config.Targets[1]
	if !reflect.DeepEqual(reader.Disks[0], writer.Disks[0]) || !strings.HasSuffix(writer.Disks[0].Serial, "beaf21") || writer.Disks[0].ReadOnly {
		t.Errorf("the disks are %+v and %+v", reader.Disks[0], writer.Disks[0])
	}
	if rule := reader.Allow[0]; rule.ReadOnly || fmt.Sprint(rule.ReadOnlyLUNs) != "[1]" || writer.Allow[0].ReadOnly || writer.Allow[0].ReadOnlyLUNs != nil {
		t.Errorf("the rules are %+v and %+v", rule, writer.Allow[0])
	}
	if !strings.Contains(notes, "backup LUN 1: gets the serial number") {
		t.Errorf("the new identity is not named:\n%s", notes)
	}
}
