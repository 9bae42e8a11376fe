package initiator_test

import (
	"context"
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/iwarp"
)

// These wrap a provider so that its registrations count against a limit on locked memory, as a device's do.
type (
	pinningProvider struct {
		verbs.Provider
		budget *atomic.Int64
	}
	pinningEndpoint struct {
		verbs.Endpoint
		budget *atomic.Int64
	}
	pinningDevice struct {
		verbs.Device
		budget *atomic.Int64
	}
	pinningDomain struct {
		verbs.Domain
		budget *atomic.Int64
	}
	pinnedRegion struct {
		verbs.Region
		unpin func()
	}
)

func (p pinningProvider) Resolve(ctx context.Context, addr netip.AddrPort) (verbs.Endpoint, error) {
	e, err := p.Provider.Resolve(ctx, addr)
	return pinningEndpoint{e, p.budget}, err
}

func (e pinningEndpoint) Device() verbs.Device { return pinningDevice{e.Endpoint.Device(), e.budget} }

func (e pinningEndpoint) NewQueuePair(d verbs.Domain, config verbs.QueueConfig) (verbs.QueuePair, error) {
	return e.Endpoint.NewQueuePair(d.(pinningDomain).Domain, config)
}

func (d pinningDevice) NewDomain() (verbs.Domain, error) {
	domain, err := d.Device.NewDomain()
	return pinningDomain{domain, d.budget}, err
}

func (d pinningDomain) Register(memory []byte, access verbs.Access) (verbs.Region, error) {
	unpin := func() { d.budget.Add(int64(len(memory))) }
	if d.budget.Add(-int64(len(memory))) < 0 {
		unpin()
		return nil, verbs.ErrLockedMemory
	}
	region, err := d.Domain.Register(memory, access)
	return pinnedRegion{region, unpin}, err
}

func (r pinnedRegion) Close() error {
	r.unpin()
	return r.Region.Close()
}

func TestCommandsWaitForLockedMemory(t *testing.T) {
	var budget atomic.Int64
	budget.Store(1 << 20)
	options := initiator.Options{Registration: regpool.PerCommand, Provider: pinningProvider{iwarp.New(iwarp.Options{}), &budget}}
	url := serveMemory(t).url(initiator.ISERTCP)
	wantError(t, dialError(t, url, options), verbs.ErrLockedMemory, "")

	budget.Store(8 << 20)
	disk, data := dial(t, url, options), random(1, 4<<20)
	budget.Store(300 << 10) // One command's worth.
	check(t, write(disk, data, 0))
	wantBytes(t, disk, data, 0)

	budget.Store(100 << 10)
	wantError(t, write(disk, data, 0), verbs.ErrLockedMemory, "")
	roundTrip(t, disk, 2)
	if stats := disk.Stats(); stats.Reconnects != 0 {
		t.Errorf("stats are %+v", stats)
	}
}
