package soak

import (
	"slices"
	"syscall"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

// Each fault returns once it has been injected, without waiting for the recovery.
var faults = map[string]func(*world){
	"cut towards the target":    func(w *world) { w.cut(rig.ToTarget) },
	"cut towards the initiator": func(w *world) { w.cut(rig.ToInitiator) },
	"half-open connection":      (*world).silence,
	"killed initiator":          (*world).killInitiator,
	"killed target":             func(w *world) { w.process.Restart() },
	"stopped target":            (*world).stopTarget,
	"stall and abort":           (*world).stall,
	"cleared task set":          func(w *world) { w.reset(initiator.ClearTaskSet) },
	"LUN reset":                 func(w *world) { w.reset(initiator.ResetLUN) },
	"warm reset":                func(w *world) { w.reset(initiator.ResetTargetWarm) },
	"cold reset":                func(w *world) { w.reset(initiator.ResetTargetCold) },
	"LUN added or removed":      (*world).toggleSpare,
	"disk grown":                (*world).grow,
	"disk reopened":             (*world).reopen,
	"disk renamed":              (*world).rename,
	"settings changed":          (*world).changeSettings,
	"host fenced":               func(w *world) { w.cluster.fence() },
	"API changes":               func(w *world) { w.administrator.makeChanges() },
	"killed during a change":    func(w *world) { w.administrator.killDuringChange() },
	"filesystem frozen":         (*world).freeze,
	"file server stopped":       (*world).stopFileServer,
}

func (w *world) cut(direction rig.Direction) {
	c := w.pick(w.proxied)
	w.awaitProgress(c)
	before := c.proxy.Connections()
	c.proxy.CutAfter(direction, w.random.IntN(1<<(4+w.random.IntN(14))))
	w.await(c.url+" connects again", func() bool { return c.proxy.Connections() > before })
}

// silence delivers a connection's last writes after those of the connection that replaced it.
func (w *world) silence() {
	c := w.pick(w.proxied)
	w.awaitProgress(c)
	c.proxy.Hold()
	defer c.proxy.Release()
	for range 4 {
		w.awaitProgress(c)
	}
}

func (w *world) killInitiator() {
	c := w.pick(w.clients)
	w.awaitProgress(c)
	c.kill()
	c.start()
}

func (w *world) stopTarget() {
	w.process.Signal(syscall.SIGTERM)
	if status := w.process.Wait(); status != 0 {
		w.t.Fatalf("the target stopped with status %d", status)
	}
	w.process.Restart()
}

// stall holds a disk until an initiator aborts a command.
func (w *world) stall() {
	c := w.pick(w.stalled)
	w.awaitProgress(c)
	before := c.queue.Stats().Timeouts
	defer w.stallable.Stall(w.t)()
	w.await("a command times out", func() bool { return c.queue.Stats().Timeouts > before })
}

func (w *world) reset(scope initiator.ResetScope) {
	ctx := w.t.Context()
	disk, err := initiator.Dial(ctx, url("iscsi", w.server.Address, w.random.IntN(spareLUN)), initiator.Options{InitiatorName: rig.InitiatorName})
	rig.Check(w.t, err)
	defer disk.Close()
	// A login that is in progress may finish after the reset, so only these are sure to end.
	before := w.server.Status().Sessions
	wasThere := func(s target.SessionStatus) bool {
		return slices.ContainsFunc(before, func(old target.SessionStatus) bool { return old.Remote == s.Remote && old.Since.Equal(s.Since) })
	}
	rig.Check(w.t, disk.Reset(ctx, scope))
	if scope == initiator.ResetTargetCold { // The fencing hosts do not log in again.
		w.await("the reset has ended the sessions", func() bool {
			return !slices.ContainsFunc(w.server.Status().Sessions, wasThere)
		})
	}
}

// reload applies a change to the list of disks, which must be a change. It does not wait for the
// commands from before, so later faults overlap with those.
func (w *world) reload(change func([]target.Disk) []target.Disk) {
	config := &w.server.Config
	config.Targets = slices.Clone(config.Targets)
	config.Targets[0].Disks = change(slices.Clone(config.Targets[0].Disks))
	if change, err := w.server.Apply(w.t.Context(), *config); err != nil || len(change.Lines) != 1 {
		w.t.Fatalf("a reload changed %q, %v", change.Lines, err)
	}
}

func (w *world) toggleSpare() {
	w.reload(func(disks []target.Disk) []target.Disk {
		if len(disks) > spareLUN {
			return disks[:spareLUN]
		}
		return append(disks, target.Disk{LUN: spareLUN, Backend: backend.NewNull(1 << 20)})
	})
}

func (w *world) grow() {
	rig.Check(w.t, w.file.Resize(w.file.Size()+4096))
	w.await("a reload finds the new size", func() bool {
		changes, err := w.server.Reload(w.server.Config)
		rig.Check(w.t, err)
		return len(changes) == 1
	})
}

// rename gives a LUN that is in use another logical unit on the same backend.
func (w *world) rename() {
	w.reload(func(disks []target.Disk) []target.Disk {
		disks[fileLUN].Name = map[string]string{"disk0": "renamed", "renamed": "disk0"}[disks[fileLUN].Name]
		return disks
	})
}

// reopen gives a LUN that is in use another backend for the same bytes.
func (w *world) reopen() {
	w.reload(func(disks []target.Disk) []target.Disk {
		disks[stallableLUN].Backend = &struct{ backend.Backend }{w.stallable}
		return disks
	})
}
