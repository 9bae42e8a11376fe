package daemon

import (
	"context"
	"time"

	"github.com/goiser/goiser/internal/apiserver"
	"github.com/goiser/goiser/target/api"
)

// statusPatience is how long a server gets to give its status.
const statusPatience = 30 * time.Second

// Status is the state of a running server at one moment.
type Status = apiserver.Status

// AskStatus returns the status of the server that holds a state directory.
func AskStatus(ctx context.Context, stateDir string) (status Status, err error) {
	ctx, cancel := context.WithTimeout(ctx, statusPatience)
	defer cancel()
	err = api.Local(stateDir).Status(ctx, &status)
	return status, err
}
