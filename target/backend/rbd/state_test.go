//go:build ceph

package rbd

import (
	"reflect"
	"strings"
	"testing"
)

// Images hold this for good: never edit it.
const stateV1 = `{"version":1,"gateways":[{"name":"a","client":"4151"},{"name":"b","client":"18364758544493064720"}],"record":"e30="}`

func TestStateV1(t *testing.T) {
	got, err := decodeState([]byte(stateV1), "rbd_header.1")
	want := state{Version: 1, Gateways: []member{{"a", 4151}, {"b", 0xfedcba9876543210}}, Record: []byte("{}")}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
	for text, says := range map[string]string{stateV1[:40]: "rmomapkey rbd_header.1 goiser", `{"version":2}`: "upgrade"} {
		if _, err := decodeState([]byte(text), "rbd_header.1"); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%s gives %v, want an error that says %q", text, err, says)
		}
	}
}
