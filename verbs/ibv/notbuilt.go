//go:build !rdma || !cgo

package ibv

import (
	"fmt"

	"github.com/goiser/goiser/verbs"
)

func newProvider(Polling) (verbs.Provider, error) {
	return nil, fmt.Errorf("%w: run `apt install libibverbs-dev librdmacm-dev`, then `go build -tags rdma ./cmd/...`", ErrNotBuilt)
}
