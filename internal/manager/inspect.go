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

// Inspect returns a plan's own warnings, and one for each fault that it can find in a disk or an address without
// locking the disk or listening. running is the status of the server that has the plan's state directory, or nil.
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
	// An older server does not list its portals in its status, so its own ports would be reported as busy.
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
	checks, found := make([]*call, len(plan.Stores)), make([]fs.FileInfo, len(plan.Stores))
	for i, wanted := range plan.Stores {
		// Without the state directory we cannot tell which disks are new, and only new disks may be probed.
		wanted.Raw = wanted.Raw || stateDir == ""
		checks[i] = m.calls.start(wanted, nil, func() (err error) {
			found[i], err = checkStore(wanted, stateDir)
			return err
		})
	}
	await(ctx, reloadTimeout, checks)
	first := map[fileID]config.Store{}
	for i, wanted := range plan.Stores {
		fault := fmt.Errorf("the storage of %q has not answered; check it", wanted.Name)
		if checks[i].ended() {
			fault = checks[i].err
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
	var checks []*call
	for i, p := range plan.Pools {
		if p.Kind == config.File {
			folder := config.Store{Name: "pool " + p.Name, Key: config.Key{"pool", i}, Source: config.Source{Kind: p.Kind, Path: p.Path}}
			checks = append(checks, m.calls.start(folder, nil, func() error { return unix.Access(p.Path+"/.", unix.R_OK|unix.W_OK|unix.X_OK) }))
		}
	}
	await(ctx, reloadTimeout, checks)
	for _, check := range checks {
		switch folder := check.store; {
		case !check.ended():
			faults = append(faults, folder.Errorf("path", "the filesystem of %q does not answer; check it", folder.Path))
		case check.err != nil:
			faults = append(faults, folder.Errorf("path", "cannot keep disks in %q: %w; make it a folder that the server's user may write to", folder.Path, check.err))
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
