//go:build !ceph

package rbd

import (
	"errors"

	"github.com/goiser/goiser/target/backend"
)

func open(location) (backend.Backend, error) {
	return nil, errors.New("this program was built without Ceph: install librbd-dev and build it with -tags ceph")
}
