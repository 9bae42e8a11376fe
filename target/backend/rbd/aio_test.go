//go:build ceph

package rbd

import (
	"reflect"
	"strings"
	"testing"

	librbd "github.com/ceph/go-ceph/rbd"
)

// newAIO reads this private field, so an upgrade of go-ceph that changes it must fail here and not in a server.
func TestGoCephHasTheHandle(t *testing.T) {
	field, found := reflect.TypeFor[librbd.Image]().FieldByName("image")
	if !found || field.Type.Kind() != reflect.UnsafePointer || !strings.HasSuffix(field.Type.Name(), "rbd_image_t") {
		t.Fatalf("go-ceph's Image has no field image of type rbd_image_t: found %v", field.Type)
	}
}
