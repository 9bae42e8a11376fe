package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/initiator/blockdev"
	"github.com/goiser/goiser/internal/cli"
)

type attachState string

const (
	attachServing      attachState = "serving"
	attachUnresponsive attachState = "unresponsive"
	attachOrphan       attachState = "orphan"
)

// attachStatus is an entry of list. Only a server that answers gives the fields from PID on.
type attachStatus struct {
	Name          string            `json:"name"`
	Device        string            `json:"device"`
	Link          string            `json:"link"`
	Frontend      blockdev.Frontend `json:"frontend"`
	State         attachState       `json:"state"`
	Advice        string            `json:"advice,omitempty"`
	InitiatorName string            `json:"initiator_name"`
	attachedDisk
	// Paths has an entry for each session: every URL, on every queue.
	Paths []initiator.PathStatus `json:"paths"`

	PID          int   `json:"pid"`
	Queues       int   `json:"queues"`
	Size         int64 `json:"size"`
	DiskSize     int64 `json:"disk_size"`
	ReadOnly     bool  `json:"read_only"`
	DiskReadOnly bool  `json:"disk_read_only"`
}

func listCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "list",
		Short: "Show the attached disks and their paths",
		Args:  cli.Args(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			statuses, err := listAttachments(cmd.Context())
			if len(statuses) == 0 && os.Geteuid() != 0 {
				fmt.Fprintln(cmd.ErrOrStderr(), "only root sees the disks that root has attached")
			}
			if asJSON {
				return errors.Join(err, cli.WriteJSON(cmd.OutOrStdout(), statuses))
			}
			return errors.Join(err, listTable(cmd.OutOrStdout(), statuses))
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

// listAttachments returns what it could learn, even with an error.
func listAttachments(ctx context.Context) ([]attachStatus, error) {
	all, err := loadAttachments()
	statuses, errs := make([]attachStatus, len(all)), make([]error, len(all))
	var asking sync.WaitGroup
	for i, a := range all {
		asking.Go(func() { statuses[i], errs[i] = a.examine(ctx) })
	}
	asking.Wait()
	return slices.DeleteFunc(statuses, func(s attachStatus) bool { return s.Device == "" }), errors.Join(err, errors.Join(errs...))
}

// examine returns a status without a device if the disk is not attached.
func (a *attachment) examine(ctx context.Context) (attachStatus, error) {
	reply, silence := a.ask(ctx, attachRequest{}, statusPatience)
	if silence == nil {
		return reply.Status, nil
	}
	path, frontend, err := blockdev.Find(a.Label)
	status := a.statusOf(path, frontend, attachOrphan)
	switch {
	case !errors.Is(silence, errNoServer):
		status.State, status.Advice = attachUnresponsive, silence.Error()+"; detach --force ends it"
	case frontend == blockdev.Ublk:
		status.Advice = "its server has gone and I/O waits; attach again to resume it, or detach it"
	default:
		status.Advice = "its server has gone and I/O fails; unmount it, then attach again or detach it"
	}
	return status, err
}

// statusOf returns what can be known without the server.
func (a *attachment) statusOf(device string, frontend blockdev.Frontend, state attachState) attachStatus {
	status := attachStatus{
		Name: a.name, Device: device, Link: a.link(), Frontend: frontend, State: state,
		InitiatorName: a.InitiatorName, attachedDisk: a.attachedDisk,
	}
	for _, text := range a.URLs {
		url, _ := initiator.ParseURL(text)
		status.Paths = append(status.Paths, initiator.PathStatus{URL: text, Transport: url.Transport, State: initiator.PathClosed})
	}
	return status
}

func listTable(out io.Writer, statuses []attachStatus) error {
	var notes strings.Builder
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "DEVICE\tNAME\tFRONTEND\tSIZE\tSTATE\tPATH\tRECONNECTS\tURL")
	for _, s := range statuses {
		size := "-"
		if s.Size > 0 {
			size = cli.Size(s.Size).Rounded()
		}
		start := fmt.Sprintf("%s\t%s\t%s\t%s\t%s", s.Device, cli.Printable(s.Name), s.Frontend, size, s.State)
		for _, p := range pathsByURL(s.Paths) {
			fmt.Fprintf(w, "%s\t%s\t%d\t%s\n", start, p.State, p.Reconnects, cli.Printable(p.URL))
			start = "\t\t\t\t"
			if p.Error != "" {
				fmt.Fprintf(&notes, "%s: %s\n", s.Device, cli.Printable(p.Error))
			}
		}
		if s.Advice != "" {
			fmt.Fprintf(&notes, "%s: %s\n", s.Device, cli.Printable(s.Advice))
		}
	}
	fmt.Fprint(w, notes.String())
	return w.Flush()
}

// pathsByURL merges the sessions of each URL. A path is active only if all of them are.
func pathsByURL(sessions []initiator.PathStatus) (paths []initiator.PathStatus) {
	for _, s := range sessions {
		i := slices.IndexFunc(paths, func(p initiator.PathStatus) bool { return p.URL == s.URL })
		if i < 0 {
			paths = append(paths, s)
			continue
		}
		paths[i].Reconnects += s.Reconnects
		if s.State != initiator.PathActive {
			paths[i].State, paths[i].Error = s.State, s.Error
		}
	}
	return paths
}
