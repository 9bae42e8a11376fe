//go:build !ceph

package pool

import (
	"fmt"

	"github.com/goiser/goiser/internal/config"
)

func openCeph(c config.Pool) (Pool, error) {
	return nil, fmt.Errorf("cannot open the Ceph pool %q: this program was built without Ceph: install librbd-dev and build it with -tags ceph", c.Path)
}
