package test

import (
	"slices"
	"sync/atomic"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestReadOnlyRule(t *testing.T) {
	eachTransport(t, func(t *testing.T, over transport) {
		config := rig.Disks(rig.Memory(t, mib))
		config.Targets[0].Access = []target.Rule{{Initiator: bob, ReadOnly: true}, {}}
		url, data := serve(t, over, config).URL(over, 0), rig.Random(1, 64*kib)
		reader := rig.Dial(t, url, initiator.Options{InitiatorName: bob})
		put(t, rig.Dial(t, url, initiator.Options{InitiatorName: alice}), data)
		_, err := reader.WriteAt(make([]byte, len(data)), 0)
		wantError(t, err, initiator.ErrReadOnly)
		rig.Same(t, "what the reader reads", contents(t, reader, 0, len(data)), data)
	})
}

func TestReadersColdResetEndsOnlyItsOwnSession(t *testing.T) {
	config := rig.Disks(rig.Memory(t, mib))
	config.Targets[0].Access = []target.Rule{{Initiator: bob, ReadOnly: true}, {}}
	server := rig.Serve(t, config)
	writer, reader := login(t, server, alice), login(t, server, bob)
	manage(reader, iscsi.ResetTargetCold, 0, nil)
	reader.ExpectClose()
	wantStatus(t, "the writer's write", writer.Do(0, scsi.Write(0, 1, false), 0, make([]byte, block)), scsi.StatusGood)
}

// dirtyTracker knows whether anything has been written since the last flush.
type dirtyTracker struct {
	backend.Backend
	dirty atomic.Bool
}

func (d *dirtyTracker) WriteAt(p []byte, offset int64) (int, error) {
	defer d.dirty.Store(true)
	return d.Backend.WriteAt(p, offset)
}

func (d *dirtyTracker) Sync() error {
	d.dirty.Store(false)
	return d.Backend.Sync()
}

func TestReloadToReadOnlyEndsAndFlushesTheHostsWrites(t *testing.T) {
	tracker := &dirtyTracker{Backend: rig.Memory(t, mib)}
	slow := &rig.Stallable{Backend: tracker}
	server := rig.Serve(t, rig.Disks(slow))
	host, data := login(t, server, alice), rig.Random(1, block)
	resume := slow.Stall(t)
	host.Send(host.Command(0, scsi.Write(0, 1, false), iscsi.Writes, block), data)
	rig.Eventually(t, "the write is in the backend", func() bool { return slow.Waiting() == 1 })

	config := server.Config
	config.Targets = slices.Clone(config.Targets)
	config.Targets[0].Access = []target.Rule{{ReadOnlyLUNs: []uint16{0}}}
	change, err := server.Apply(t.Context(), config)
	rig.Check(t, err)
	ping(t, host, nil)
	select {
	case <-change.Draining["disk0"]:
		t.Fatal("the change is over while a write is running")
	default:
	}
	resume()
	<-change.Draining["disk0"]
	rig.Same(t, "the disk", contents(t, tracker, 0, block), data)
	equal(t, "the disk has unflushed writes", tracker.dirty.Load(), false)
	host.Finish(nil)
	equal(t, "the change is announced", slices.Contains(host.Attentions(0), scsi.CodeModeParametersChanged), true)
	equal(t, "a later write", host.Do(0, scsi.Write(0, 1, false), 0, data).Sense.Code, scsi.CodeWriteProtected)
}
