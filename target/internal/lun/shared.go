package lun

import (
	"bytes"
	"encoding/json"
	"fmt"

	"go.uber.org/zap"

	"github.com/goiser/goiser/target/backend"
)

// sharedRecord is the stored form of the reservations on a shared backend. They
// are always stored, since one server's power loss is not the disk's.
type sharedRecord struct {
	Version      int          `json:"version"`
	Generation   uint32       `json:"generation"`
	Reservations reservations `json:"reservations"`
}

func decodeRecord(record []byte) (*reservations, error) {
	if len(record) == 0 {
		return new(reservations), nil
	}
	var r sharedRecord
	err := json.Unmarshal(record, &r)
	if err == nil && r.Version != reservationsVersion {
		return nil, fmt.Errorf("the shared reservations have version %d, and this program reads %d: upgrade it", r.Version, reservationsVersion)
	}
	if err == nil {
		err = r.Reservations.Validate()
	}
	if err != nil {
		return nil, fmt.Errorf("the shared reservations are damaged (%w): stop every server and remove them", err)
	}
	r.Reservations.generation = r.Generation
	return &r.Reservations, nil
}

// share joins the servers of a shared backend. This server's name among them is
// kept beside the reservation file, so that it keeps its port group.
func (d *Disk) share() error {
	file := d.reservationFile
	if file != "" {
		file += ".gateway"
	}
	name, err := LoadIdentity(file)
	if err != nil {
		return err
	}
	return d.volume.Call(func() (err error) {
		d.leave, err = d.volume.Shared().Join(name.Serial, d.observe)
		return err
	})
}

// observe brings the disk in line with what the servers have agreed on.
func (d *Disk) observe(view backend.View) {
	next := aluaState{count: uint16(view.Servers), self: uint16(view.Self), active: uint16(view.Active)}
	if size := d.volume.Size(); view.Size != size {
		d.Resize(view.Size)
		if view.Size < size {
			d.volume.Fence()
		}
	}
	old := *d.alua.Load()
	if next == old && bytes.Equal(view.Record, d.observed) && len(view.Note) == 0 {
		return
	}
	state, err := decodeRecord(view.Record)
	if err != nil {
		d.volume.LogFailure(err)
	}
	var news effects
	_ = json.Unmarshal(view.Note, &news) // most views have no note
	d.observed = view.Record

	d.mu.Lock()
	d.alua.Store(&next)
	d.unreadable = err != nil
	if err == nil {
		d.reservations.Store(state)
	}
	if next.active != old.active {
		d.raiseAll(attentionAccessChanged, nil)
	}
	if next.active != next.self && d.reserve6Holder != nil {
		d.reserve6Holder = nil // the next active server knows nothing of it
		d.raiseAll(attentionLUNReset, nil)
	}
	d.notify(news, nil)
	d.updateRestrictions()
	d.mu.Unlock()
	d.volume.Fence()

	if next != old {
		d.log.Info("port groups changed", zap.String("serial", d.identity.Serial), zap.Bool("active", next.active == next.self),
			zap.Int("group", view.Self), zap.Int("active_group", view.Active))
	}
}

// changeShared is PERSISTENT RESERVE OUT on a shared backend, through any server. It takes no range lock. It
// waits for the other servers, so a fence that one of them causes here must not wait for it.
func (r *reserveOutRequest) changeShared(c *Command, apply func(*reserveOutRequest) error) error {
	d := c.disk()
	d.changing.Lock()
	defer d.changing.Unlock()
	change := func(record []byte) (next, note []byte, err error) {
		old, err := decodeRecord(record)
		if err != nil {
			return nil, nil, err
		}
		if c.Aborted() {
			return nil, nil, errAborted
		}
		if err := r.computeState(d, old, apply); err != nil {
			return nil, nil, err
		}
		if next, err = json.Marshal(sharedRecord{reservationsVersion, r.generation, r.reservations}); err == nil {
			note, err = json.Marshal(r.effects)
		}
		return next, note, err
	}
	if err := d.volume.Call(func() error { return d.volume.Shared().Update(change) }); err != nil {
		return err
	}
	d.mu.Lock()
	d.notify(r.effects, c)
	d.mu.Unlock()
	d.volume.Fence()
	return nil
}
