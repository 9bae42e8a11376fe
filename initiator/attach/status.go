package attach

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/initiator/blockdev"
)

// State says whether a device is being served.
type State string

// The states.
const (
	Serving      State = "serving"
	Unresponsive State = "unresponsive" // Its server lives, and has not answered in time.
	Orphan       State = "orphan"       // Its server has died.
)

// Status describes an attachment. Only a server that answers gives the fields from PID on.
type Status struct {
	Name          string            `json:"name"`
	Device        string            `json:"device"`
	Link          string            `json:"link"`
	Frontend      blockdev.Frontend `json:"frontend"`
	State         State             `json:"state"`
	Advice        string            `json:"advice,omitempty"`
	InitiatorName string            `json:"initiator_name"`
	Disk
	// Paths has an entry for each session: every URL, on every queue.
	Paths []initiator.PathStatus `json:"paths"`

	PID          int   `json:"pid"`
	Queues       int   `json:"queues"`
	Size         int64 `json:"size"`
	DiskSize     int64 `json:"disk_size"`
	ReadOnly     bool  `json:"read_only"`
	DiskReadOnly bool  `json:"disk_read_only"`
}

// List describes the attachments that have a device. It returns what it could learn, even with an error.
func (s Store) List(ctx context.Context) ([]Status, error) {
	all, err := s.loadAll()
	statuses, errs := make([]Status, len(all)), make([]error, len(all))
	var asking sync.WaitGroup
	for i, a := range all {
		asking.Go(func() { statuses[i], errs[i] = a.Status(ctx) })
	}
	asking.Wait()
	return slices.DeleteFunc(statuses, func(s Status) bool { return s.Device == "" }), errors.Join(err, errors.Join(errs...))
}

// Status describes the attachment. Its Device is empty if the disk is not attached.
func (a *Attachment) Status(ctx context.Context) (Status, error) {
	reply, silence := a.ask(ctx, query{}, statusTimeout)
	if silence == nil {
		return reply.Status, nil
	}
	path, frontend, err := blockdev.Find(a.record.Label)
	status := a.statusOf(path, frontend, Orphan)
	switch {
	case !errors.Is(silence, errNoServer):
		status.State, status.Advice = Unresponsive, silence.Error()+"; detach --force ends it"
	case frontend == blockdev.Ublk:
		status.Advice = "its server has gone and I/O waits; attach again to resume it, or detach it"
	default:
		status.Advice = "its server has gone and I/O fails; unmount it, then attach again or detach it"
	}
	return status, err
}

// statusOf returns what can be known without the server.
func (a *Attachment) statusOf(device string, frontend blockdev.Frontend, state State) Status {
	status := Status{
		Name: a.name, Device: device, Link: a.link(), Frontend: frontend, State: state,
		InitiatorName: a.record.InitiatorName, Disk: a.record.Disk,
	}
	for _, text := range a.record.URLs {
		url, _ := initiator.ParseURL(text)
		status.Paths = append(status.Paths, initiator.PathStatus{URL: text, Transport: url.Transport, State: initiator.PathClosed})
	}
	return status
}

// PathsByURL merges the sessions of each URL. A path is active only if all of them are.
func (s Status) PathsByURL() (paths []initiator.PathStatus) {
	for _, session := range s.Paths {
		i := slices.IndexFunc(paths, func(p initiator.PathStatus) bool { return p.URL == session.URL })
		if i < 0 {
			paths = append(paths, session)
			continue
		}
		paths[i].Reconnects += session.Reconnects
		if session.State != initiator.PathActive {
			paths[i].State, paths[i].Error = session.State, session.Error
		}
	}
	return paths
}
