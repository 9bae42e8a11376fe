package attach

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/goiser/goiser/initiator"
)

// claim returns the attachment for this process to serve, locked and with its record saved. If another process
// serves it already, claim returns nil and the status from that process.
func (s Store) claim(ctx context.Context, r Request) (*Attachment, Status, error) {
	wanted := record{InitiatorName: r.Initiator.InitiatorName, ISID: formatISID(r.Initiator.ISID)}
	for _, text := range r.URLs {
		url, _ := initiator.ParseURL(text)
		wanted.URLs = append(wanted.URLs, url.String())
	}
	// Look for a running server before logging in. During an outage the login would fail, although the
	// device is still attached.
	known, _ := s.loadAll()
	for _, a := range known {
		if (r.Name == "" || r.Name == a.name) && a.record.InitiatorName == wanted.InitiatorName && a.record.hasPaths(wanted.URLs) {
			if reply, err := a.ask(ctx, query{}, statusTimeout); err == nil {
				return nil, reply.Status, r.satisfiedBy(a, wanted, reply.Status)
			}
		}
	}

	info, err := r.identify(ctx)
	if err != nil {
		return nil, Status{}, err
	}
	wanted.Disk = diskOf(info)
	// Another process may be starting or ending the same attachment.
	for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		a, err := s.lockAttachment(r.Name, wanted)
		if err != nil || a.lock != nil {
			return a, Status{}, err
		}
		if reply, err := a.ask(ctx, query{}, statusTimeout); err == nil {
			return nil, reply.Status, r.satisfiedBy(a, wanted, reply.Status)
		}
		if ctx.Err() != nil {
			return nil, Status{}, ctx.Err()
		}
		if time.Since(start) > time.Minute {
			return nil, Status{}, fmt.Errorf("the process that serves %s does not answer; end it with: iser-init detach --force %[1]s", a.name)
		}
	}
}

// identify logs in to learn which disk the URLs lead to. It uses a random ISID, so that it ends no other
// session.
func (r Request) identify(ctx context.Context) (initiator.Info, error) {
	options := r.Initiator
	options.ISID, options.Depth = [6]byte{}, 1
	q, err := initiator.OpenQueue(ctx, r.URLs[0], os.Getpagesize(), options)
	if err != nil {
		return initiator.Info{}, err
	}
	defer q.Close()
	return q.Info(), nil
}

// satisfiedBy returns nil if a running attachment is what was asked for, and otherwise an error that says how
// it differs.
func (r Request) satisfiedBy(a *Attachment, wanted record, status Status) error {
	var how string
	switch {
	case !a.record.hasPaths(wanted.URLs):
		how = "through " + strings.Join(a.record.URLs, " and ")
	case a.record.InitiatorName != wanted.InitiatorName:
		how = "for the initiator " + a.record.InitiatorName
	case wanted.ISID != "" && wanted.ISID != a.record.ISID:
		how = "with the ISID " + a.record.ISID
	case cmp.Or(r.Frontend, status.Frontend) != status.Frontend:
		how = "with " + string(status.Frontend)
	case r.ReadOnly && !status.ReadOnly:
		how = "for writing"
	case !r.ReadOnly && status.ReadOnly && !status.DiskReadOnly:
		how = "read-only"
	default:
		return nil
	}
	return fmt.Errorf("%s is already attached as %s, %s; detach it first", a.name, status.Device, how)
}
