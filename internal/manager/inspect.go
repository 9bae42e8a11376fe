package manager

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/imagelock"
	"github.com/goiser/goiser/target"
)

// Inspect returns a plan's own warnings, and one for each fault of a disk or an address that shows
// without taking it. running is the status of the server that has the plan's state directory, or nil.
func (m *Manager) Inspect(ctx context.Context, plan *config.Plan, running *target.Status) []error {
	var faults []error
	if running == nil {
		running = &target.Status{}
		if plan.Metrics != "" {
			metrics := target.Config{Portals: []target.Portal{{Address: plan.Metrics}}}
			for _, fault := range metrics.ProbePortals(ctx, nil) {
				faults = append(faults, config.Key{"metrics"}.Errorf("%w", errors.Unwrap(fault)))
			}
		}
	}
	// A server from before portals were in the status does not say which ports it has.
	if len(running.Portals) > 0 || running.Disks == nil {
		faults = append(faults, plan.Server.ProbePortals(ctx, running.Portals)...)
	}
	faults = append(faults, m.inspectStores(ctx, plan, running.Disks)...)
	faults = append(faults, m.inspectPools(ctx, plan)...)
	warnings := slices.Clone(plan.Warnings)
	for _, fault := range faults {
		warnings = append(warnings, plan.Blame(fault))
	}
	return warnings
}

func (m *Manager) inspectStores(ctx context.Context, plan *config.Plan, running []target.DiskStatus) (faults []error) {
	stateDir := plan.Server.StateDir
	err := unix.Access(stateDir, unix.R_OK|unix.W_OK|unix.X_OK)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		faults = append(faults, config.Key{"state_dir"}.Errorf("cannot use %q: %w; correct it, or run this as the server's user", stateDir, err))
		stateDir = ""
	}
	held := map[string]bool{}
	for _, disk := range running {
		held[disk.Name] = disk.Health != target.HealthMissing
	}
	m.calls.refreshMounts()
	looks, found := make([]*call, len(plan.Stores)), make([]fs.FileInfo, len(plan.Stores))
	for i, wanted := range plan.Stores {
		// Without the state, nothing says that a disk is new, and so nothing may be probed.
		wanted.Raw = wanted.Raw || stateDir == ""
		looks[i] = m.calls.start(wanted, nil, func() (err error) {
			found[i], err = look(wanted, stateDir)
			return err
		})
	}
	await(ctx, reloadPatience, looks)
	first := map[fileID]config.Store{}
	for i, wanted := range plan.Stores {
		fault := fmt.Errorf("the storage of %q has not answered; check it", wanted.Name)
		if looks[i].ended() {
			fault = looks[i].err
			if errors.Is(fault, imagelock.ErrInUse) && held[wanted.Name] {
				fault = nil
			}
			if fault == nil && found[i] != nil {
				fault = checkFound(wanted, found[i], first)
			}
		}
		if fault != nil {
			faults = append(faults, wanted.Errorf("path", "%w", fault))
		}
	}
	return faults
}

// inspectPools looks at the pools that are folders. It does not ask Ceph.
func (m *Manager) inspectPools(ctx context.Context, plan *config.Plan) (faults []error) {
	var looks []*call
	for i, p := range plan.Pools {
		if p.Kind == config.File {
			folder := config.Store{Name: "pool " + p.Name, Key: config.Key{"pool", i}, Source: config.Source{Kind: p.Kind, Path: p.Path}}
			looks = append(looks, m.calls.start(folder, nil, func() error { return unix.Access(p.Path+"/.", unix.R_OK|unix.W_OK|unix.X_OK) }))
		}
	}
	await(ctx, reloadPatience, looks)
	for _, look := range looks {
		switch folder := look.store; {
		case !look.ended():
			faults = append(faults, folder.Errorf("path", "the filesystem of %q does not answer; check it", folder.Path))
		case look.err != nil:
			faults = append(faults, folder.Errorf("path", "cannot keep disks in %q: %w; make it a folder that the server's user may write to", folder.Path, look.err))
		}
	}
	return faults
}

// fileID is a device's number, or a regular file's filesystem and inode.
type fileID struct{ device, inode uint64 }

func idOf(found fs.FileInfo) fileID {
	stat := found.Sys().(*syscall.Stat_t)
	if found.Mode().IsRegular() {
		return fileID{uint64(stat.Dev), stat.Ino} //nolint:unconvert // It has 32 bits on MIPS.
	}
	return fileID{uint64(stat.Rdev), 0} //nolint:unconvert // Likewise.
}

// checkFound warns of a file that an earlier store has under another name, or whose size is not as configured.
func checkFound(wanted config.Store, found fs.FileInfo, first map[fileID]config.Store) error {
	other, twice := first[idOf(found)]
	switch {
	case !twice:
		first[idOf(found)] = wanted
	case !other.ReadOnly || !wanted.ReadOnly:
		return fmt.Errorf("%q and %q are the same storage, so only one can be served; use one name for both", other.Name, wanted.Name)
	}
	if found.Mode().IsRegular() && wanted.Size != 0 && found.Size() > wanted.Size && !wanted.ReadOnly {
		if wanted.AllowShrink {
			return fmt.Errorf("%q will be cut from %v to %v, and the data at its end lost", wanted.Name, cli.Size(found.Size()), cli.Size(wanted.Size))
		}
		return fmt.Errorf("%q keeps its size of %v, not %v", wanted.Name, cli.Size(found.Size()), cli.Size(wanted.Size))
	}
	return nil
}
