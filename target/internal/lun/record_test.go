package lun

import (
	"reflect"
	"strings"
	"testing"

	"github.com/goiser/goiser/internal/scsi"
)

// Shared disks hold this for good: never edit it.
const sharedRecordV1 = `{"version":1,"generation":7,"reservations":{"registrations":[` +
	`{"port":{"initiator":"iqn.a","isid":"80a1b2c3d4e5","target":"iqn.t"},"key":"161","all_target_ports":true}],` +
	`"type":1,"holder":{"initiator":"iqn.a","isid":"80a1b2c3d4e5","target":"iqn.t"},"persist":true}}`

func TestSharedRecordV1(t *testing.T) {
	holder := nexusID{Initiator: "iqn.a", ISID: "80a1b2c3d4e5", Target: "iqn.t"}
	want := &reservations{
		Registrations: []registration{{Port: holder, Key: 0xa1, AllTargetPorts: true}},
		Type:          scsi.WriteExclusive, Holder: holder, Persist: true, generation: 7,
	}
	if got, err := decodeRecord([]byte(sharedRecordV1)); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
	for record, says := range map[string]string{sharedRecordV1[:60]: "damaged", `{"version":2}`: "upgrade"} {
		if _, err := decodeRecord([]byte(record)); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%s gives %v, want an error that says %q", record, err, says)
		}
	}
}
