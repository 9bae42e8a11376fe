package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/goiser/goiser/initiator"
)

// claim returns the attachment for this process to serve, locked and stored, or else the status of
// one that is served already.
func (o *attachOrder) claim(ctx context.Context) (*attachment, attachStatus, error) {
	wanted := attachRecord{InitiatorName: o.Options.InitiatorName}
	for _, text := range o.URLs {
		url, _ := initiator.ParseURL(text)
		wanted.URLs = append(wanted.URLs, url.String())
	}
	// A device that is riding out an outage is attached, though no login would succeed.
	known, _ := loadAttachments()
	for _, a := range known {
		if (o.Name == "" || o.Name == a.name) && a.InitiatorName == wanted.InitiatorName && a.hasPaths(wanted.URLs) {
			if reply, err := a.ask(ctx, attachRequest{}, statusPatience); err == nil {
				return nil, reply.Status, o.satisfiedBy(a, wanted, reply.Status)
			}
		}
	}

	info, err := o.identify(ctx)
	if err != nil {
		return nil, attachStatus{}, err
	}
	wanted.attachedDisk = diskOf(info)
	if o.Options.ISID != [6]byte{} {
		wanted.ISID = (*isid)(&o.Options.ISID).String()
	}
	// Another process may be starting or ending the same attachment.
	for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		a, err := reserveAttachment(o.Name, wanted)
		if err != nil || a.lock != nil {
			return a, attachStatus{}, err
		}
		if reply, err := a.ask(ctx, attachRequest{}, statusPatience); err == nil {
			return nil, reply.Status, o.satisfiedBy(a, wanted, reply.Status)
		}
		if ctx.Err() != nil {
			return nil, attachStatus{}, ctx.Err()
		}
		if time.Since(start) > time.Minute {
			return nil, attachStatus{}, fmt.Errorf("the process that serves %s does not answer; end it with: iser-init detach --force %[1]s", a.name)
		}
	}
}

// identify logs in under a random ISID, which evicts nobody, to learn which disk the URLs lead to.
func (o *attachOrder) identify(ctx context.Context) (initiator.Info, error) {
	options := o.Options
	options.ISID, options.Depth = [6]byte{}, 1
	q, err := initiator.OpenQueue(ctx, o.URLs[0], os.Getpagesize(), options)
	if err != nil {
		return initiator.Info{}, err
	}
	defer q.Close()
	return q.Info(), nil
}

// satisfiedBy says how a running attachment is not the one that was asked for.
func (o *attachOrder) satisfiedBy(a *attachment, wanted attachRecord, status attachStatus) error {
	var how string
	switch {
	case !a.hasPaths(wanted.URLs):
		how = "through " + strings.Join(a.URLs, " and ")
	case a.InitiatorName != wanted.InitiatorName:
		how = "for the initiator " + a.InitiatorName
	case o.Options.ISID != [6]byte{} && (*isid)(&o.Options.ISID).String() != a.ISID:
		how = "with the ISID " + a.ISID
	case cmp.Or(o.Frontend, status.Frontend) != status.Frontend:
		how = "with " + string(status.Frontend)
	case o.ReadOnly && !status.ReadOnly:
		how = "for writing"
	case !o.ReadOnly && status.ReadOnly && !status.DiskReadOnly:
		how = "read-only"
	default:
		return nil
	}
	return fmt.Errorf("%s is already attached as %s, %s; detach it first", a.name, status.Device, how)
}
