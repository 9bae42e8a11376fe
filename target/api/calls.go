package api

import (
	"context"
	"net/http"
	"net/url"
	"strconv"
	"unicode/utf8"
)

// Pools lists the pools, with their space.
func (c *Client) Pools(ctx context.Context) ([]Pool, error) {
	return call[[]Pool](ctx, c, http.MethodGet, nil, "/v1/pools")
}

// Disks lists the disks, those of the configuration included.
func (c *Client) Disks(ctx context.Context) ([]Disk, error) {
	return call[[]Disk](ctx, c, http.MethodGet, nil, "/v1/disks")
}

// Disk returns one disk.
func (c *Client) Disk(ctx context.Context, name string) (Disk, error) {
	return call[Disk](ctx, c, http.MethodGet, nil, "/v1/disks/%s", name)
}

// CreateDisk creates a thin disk, or a clone of a snapshot.
func (c *Client) CreateDisk(ctx context.Context, disk NewDisk) (Disk, error) {
	return call[Disk](ctx, c, http.MethodPost, disk, "/v1/disks")
}

// ResizeDisk grows a disk to a size in bytes. A disk never shrinks.
func (c *Client) ResizeDisk(ctx context.Context, name string, size int64) (Disk, error) {
	return call[Disk](ctx, c, http.MethodPut, NewSize{Size: size}, "/v1/disks/%s/size", name)
}

// LimitDisk changes a disk's limits.
func (c *Client) LimitDisk(ctx context.Context, name string, change LimitChange) (Disk, error) {
	return call[Disk](ctx, c, http.MethodPatch, change, "/v1/disks/%s/limit", name)
}

// ReopenDisk recovers a failed disk, which may be one of the configuration's, by opening its storage again.
func (c *Client) ReopenDisk(ctx context.Context, name string) (Disk, error) {
	return call[Disk](ctx, c, http.MethodPost, nil, "/v1/disks/%s/reopen", name)
}

// DeleteDisk deletes a disk and its data. It is no error if there is none of that name.
func (c *Client) DeleteDisk(ctx context.Context, name string) error {
	return c.remove(ctx, "/v1/disks/%s", name)
}

// Snapshots lists the snapshots of a disk, or with an empty name those of all disks.
func (c *Client) Snapshots(ctx context.Context, disk string) (snapshots []Snapshot, err error) {
	path := "/v1/snapshots"
	if disk != "" {
		path += "?disk=" + url.QueryEscape(disk)
	}
	err = c.do(ctx, http.MethodGet, path, nil, &snapshots)
	return snapshots, err
}

// Snapshot returns one snapshot. Its name is DISK@NAME.
func (c *Client) Snapshot(ctx context.Context, name string) (Snapshot, error) {
	return call[Snapshot](ctx, c, http.MethodGet, nil, "/v1/snapshots/%s", name)
}

// CreateSnapshots takes snapshots, each named DISK@NAME, at one instant: all of them or none.
func (c *Client) CreateSnapshots(ctx context.Context, names []string) (TakenSnapshots, error) {
	return call[TakenSnapshots](ctx, c, http.MethodPost, NewSnapshots{Names: names}, "/v1/snapshots")
}

// RevertSnapshot gives a disk that has no exports the content of one of its snapshots.
func (c *Client) RevertSnapshot(ctx context.Context, name string) (Disk, error) {
	return call[Disk](ctx, c, http.MethodPost, nil, "/v1/snapshots/%s/revert", name)
}

// DeleteSnapshot deletes a snapshot, and leaves its clones. It is no error if there is none of that name.
func (c *Client) DeleteSnapshot(ctx context.Context, name string) error {
	return c.remove(ctx, "/v1/snapshots/%s", name)
}

// Hosts lists the hosts, those of the configuration included.
func (c *Client) Hosts(ctx context.Context) ([]Host, error) {
	return call[[]Host](ctx, c, http.MethodGet, nil, "/v1/hosts")
}

// Host returns one host.
func (c *Client) Host(ctx context.Context, name string) (Host, error) {
	return call[Host](ctx, c, http.MethodGet, nil, "/v1/hosts/%s", name)
}

// AddHost adds a host, which sees no disk until one is exported to it.
func (c *Client) AddHost(ctx context.Context, host HostSettings) (Host, error) {
	if err := checkEncoding(host); err != nil {
		return Host{}, err
	}
	return call[Host](ctx, c, http.MethodPost, host, "/v1/hosts")
}

// SetHost replaces all of a host's settings, its secrets and limits included. Its exports stay.
func (c *Client) SetHost(ctx context.Context, host HostSettings) (Host, error) {
	if err := checkEncoding(host); err != nil {
		return Host{}, err
	}
	return call[Host](ctx, c, http.MethodPut, host, "/v1/hosts/%s", host.Name)
}

// checkEncoding refuses invalid UTF-8, which encoding/json would silently replace.
func checkEncoding(host HostSettings) error {
	texts := append([]string{}, host.Initiators...)
	for _, c := range []Credentials{host.CHAP, host.MutualCHAP, host.PreviousCHAP, host.PreviousMutualCHAP} {
		texts = append(texts, c.User, c.Secret)
	}
	for _, text := range texts {
		if !utf8.ValidString(text) {
			return Invalid.Errorf("an initiator name, a CHAP user or a secret is not UTF-8; use text, such as base64")
		}
	}
	return nil
}

// LimitHost changes a host's limits.
func (c *Client) LimitHost(ctx context.Context, name string, change LimitChange) (Host, error) {
	return call[Host](ctx, c, http.MethodPatch, change, "/v1/hosts/%s/limit", name)
}

// RemoveHost removes a host that has no exports. It is no error if there is none of that name.
func (c *Client) RemoveHost(ctx context.Context, name string) error {
	return c.remove(ctx, "/v1/hosts/%s", name)
}

// Exports lists the exports.
func (c *Client) Exports(ctx context.Context) ([]Export, error) {
	return call[[]Export](ctx, c, http.MethodGet, nil, "/v1/exports")
}

// AddExport shows a disk or a snapshot to a host, at a LUN that the server picks.
func (c *Client) AddExport(ctx context.Context, export NewExport) (Export, error) {
	return call[Export](ctx, c, http.MethodPost, export, "/v1/exports")
}

// RemoveExport takes a disk or a snapshot from a host. It returns nil only once that host's commands can
// no longer touch the disk. It is no error if there is no such export.
func (c *Client) RemoveExport(ctx context.Context, disk, host string) error {
	return c.remove(ctx, "/v1/exports/%s/%s", disk, host)
}

// Sessions lists the sessions, with their counters.
func (c *Client) Sessions(ctx context.Context) ([]Session, error) {
	return call[[]Session](ctx, c, http.MethodGet, nil, "/v1/sessions")
}

// EndSession cuts a session's connection. Its initiator may log in again. The code is [NotFound] if no
// session has that ID.
func (c *Client) EndSession(ctx context.Context, id uint64) error {
	return c.remove(ctx, "/v1/sessions/%s", strconv.FormatUint(id, 10))
}

// Status decodes the server's status into status, as [encoding/json.Unmarshal] does. Pass a pointer to a
// target.Status. This package does not name that type, so that a client need not import the server.
func (c *Client) Status(ctx context.Context, status any) error {
	return c.do(ctx, http.MethodGet, "/v1/status", nil, status)
}

// Reload makes the server apply its configuration again: all of it or, with a refusal, nothing. Only a
// [Local] client may ask. It waits for as long as ctx allows, since a large reload can take minutes.
func (c *Client) Reload(ctx context.Context, options ReloadOptions) (report ReloadReport, err error) {
	route := "/v1/reload"
	if options.DryRun { // It has its own route, because an older server would ignore a parameter and reload.
		route += "/preview"
	}
	if options.Force {
		route += "?force=true"
	}
	err = c.exchange(ctx, http.MethodPost, route, nil, &report)
	return report, err
}
