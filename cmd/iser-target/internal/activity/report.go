package activity

import (
	"context"
	"time"

	"github.com/goiser/goiser/internal/apiserver"
	"github.com/goiser/goiser/target/api"
)

// statusTimeout is how long the server gets to report its status.
const statusTimeout = 30 * time.Second

// Report is a status, and the traffic during the interval before it.
type Report struct {
	apiserver.Status
	Rates        []Traffic `json:"rates"`
	HostRates    []Named   `json:"host_rates"`
	SessionRates []Session `json:"session_rates"`
}

// AskStatus fetches the server's status, and gives up after the timeout.
func AskStatus(ctx context.Context, client *api.Client, timeout time.Duration) (status apiserver.Status, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err = client.Status(ctx, &status)
	return status, err
}

// Measure takes two statuses, one interval apart. With an interval of zero it takes one, and reports no rates.
func Measure(ctx context.Context, client *api.Client, interval time.Duration) (Report, error) {
	start := time.Now() // The server reads its counters first, and a long answer takes time after that.
	before, err := AskStatus(ctx, client, statusTimeout)
	if err != nil || interval <= 0 {
		return Report{before, []Traffic{}, []Named{}, []Session{}}, err
	}
	select {
	case <-time.After(interval):
	case <-ctx.Done():
		return Report{}, ctx.Err()
	}
	elapsed := time.Since(start)
	after, err := AskStatus(ctx, client, statusTimeout)
	return Report{
		after, rates(before.Traffic, after.Traffic, elapsed),
		hostActivity(before.Status, after.Status, elapsed), sessionActivity(before.Status, after.Status, elapsed),
	}, err
}
