package pool

import (
	"fmt"

	"github.com/goiser/goiser/internal/config"
)

func openCeph(c config.Pool) (Pool, error) {
	return nil, fmt.Errorf("cannot open the Ceph pool %q: this program has only pools in folders; name a folder", c.Path)
}
