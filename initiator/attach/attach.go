// Package attach keeps remote disks attached as block devices, beyond the life of any one process.
// It is what `iser-init attach`, `detach` and `list` use, and it shares their records.
//
// Package blockdev makes a device and serves it. This package adds a name, a link in /dev/disk/by-id,
// a server that other processes can query and stop, and a record of the sessions' identity. With that
// record a new server resumes the ublk device of one that has died. It does so only with the same initiator
// name, ISID and paths, so that its logins end every write that the dead server had in flight.
//
// [Store.Start] serves a device from a new process, and [Store.Serve] from the calling one.
package attach

import (
	"context"
	"errors"
	"fmt"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/initiator/blockdev"
)

// Request describes an attachment. Its secrets are never stored.
type Request struct {
	// Name names the attachment and its link. It defaults to the name that the disk had last, or to its NAA.
	Name string
	// URLs are the paths to one disk. To resume a device, give the same ones in the same order.
	URLs []string
	// Frontend, ReadOnly and Queues are as in [blockdev.Options].
	Frontend blockdev.Frontend
	ReadOnly bool
	Queues   int
	// Metrics is a host:port on which the server answers Prometheus at /metrics.
	Metrics string
	// Initiator configures the sessions. Its Paths are ignored, and its ISID defaults to the recorded one.
	Initiator initiator.Options
}

// Outcome says whether a request has made a new device, resumed one, or found one.
type Outcome string

// The outcomes.
const (
	Attached        Outcome = "attached"
	Resumed         Outcome = "resumed" // It is the device of a server that had died.
	AlreadyAttached Outcome = "already attached"
)

// Result is a device that works.
type Result struct {
	Status
	Outcome Outcome `json:"outcome"`
}

// Serve attaches a disk and serves its device from this process, until that is detached. It calls
// ready once the device works. If another process serves it already, Serve calls ready and returns.
// When ctx ends it detaches the device, but waits until nothing uses it.
//
// Serve locks the memory of the whole process, and exempts it from the out-of-memory killer. Call
// [RestartAsFlusher] first, and read what package blockdev asks of such a process.
func (s Store) Serve(ctx context.Context, r Request, ready func(Result)) error {
	if err := r.complete(); err != nil {
		return err
	}
	a, status, err := s.claim(ctx, r)
	switch {
	case err != nil:
		return err
	case a == nil:
		ready(Result{status, AlreadyAttached})
		return nil
	}
	return a.serve(ctx, r, ready)
}

// complete refuses what cannot work before anything is made, and fills in what the record needs.
func (r *Request) complete() (err error) {
	if len(r.URLs) == 0 {
		return errors.New("an attachment has no URL; give at least one")
	}
	for _, text := range r.URLs {
		if _, err := initiator.ParseURL(text); err != nil {
			return err
		}
	}
	if r.Name != "" && !ValidName(r.Name) {
		return fmt.Errorf("an attachment's name takes up to %d letters, digits, dots, dashes and underscores, and starts with a letter or digit", MaxName)
	}
	r.Initiator.Paths = r.URLs[1:]
	if r.Initiator.InitiatorName == "" {
		r.Initiator.InitiatorName, err = initiator.DefaultName("")
	}
	return errors.Join(err, r.Frontend.Check())
}
