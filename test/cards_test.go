package test

import (
	"context"
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/verified"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/iwarp"
)

func TestEachCardMatchesTheModel(t *testing.T) {
	for _, card := range rig.Cards() {
		t.Run(card.Name, func(t *testing.T) {
			disk := rig.Dial(t, serveOnDevice(t, rig.Memory(t, historySize), card.Options).URL(builtin, 0), initiator.Options{Provider: iwarp.New(card.Options)})
			equal(t, "the strategy", disk.Info().Registration, card.Strategy)
			checkHistory(t, disk)
		})
	}
}

// The model's commands run one at a time. Here the target has other commands' Sends to post right
// behind its RDMA Reads, which is when a card may complete them first.
func TestEachCardKeepsMixedIOIntact(t *testing.T) {
	const depth, requests = 16, 1000
	for _, card := range rig.Cards() {
		t.Run(card.Name, func(t *testing.T) {
			memory := rig.Memory(t, depth*verified.LaneSize)
			queue, err := initiator.OpenQueue(t.Context(), serveOnDevice(t, memory, card.Options).URL(builtin, 0), depth*verified.LaneSize,
				rig.Options(t, initiator.Options{Provider: iwarp.New(card.Options)}))
			rig.Check(t, err)
			defer queue.Close()
			ctx, stop := context.WithCancel(t.Context())
			defer stop()
			load, ended := verified.New(1, 0, depth), make(chan error, 1)
			go func() { ended <- load.Run(ctx, queue) }()
			rig.Eventually(t, "the load gets through", func() bool { return load.Done() >= requests || len(ended) > 0 })
			stop()
			rig.Check(t, <-ended)
			rig.Check(t, load.Check(memory))
			equal(t, "reconnects", queue.Stats().Reconnects, 0)
		})
	}
}

func portalOn(provider verbs.Provider, disk backend.Backend) target.Config {
	config := rig.Disks(disk)
	config.Portals = []target.Portal{{Address: "127.0.0.1:0", Transports: []target.Transport{target.ISER}, Provider: provider}}
	return config
}

func TestDeviceIsRefusedByNameWithWhatItLacks(t *testing.T) {
	memory := rig.Memory(t, mib)
	for _, c := range []struct {
		lower             func(*verbs.Limits)
		initiator, target string
	}{
		{func(l *verbs.Limits) { l.MaxReadsIn, l.MaxReadsOut = 0, 0 }, "cannot answer RDMA Reads", "cannot issue RDMA Reads"},
		{func(l *verbs.Limits) { l.MaxSpans = 0 }, "scatter/gather", "scatter/gather"},
		{func(l *verbs.Limits) { l.MaxRequests = 4 }, "work requests", "work requests"},
		{func(l *verbs.Limits) { l.MaxTransfer = 4 * kib }, "largest message", "largest message"},
	} {
		provider := iwarp.New(iwarp.Options{Limits: c.lower})
		_, err := initiator.Dial(t.Context(), serveOnDevice(t, memory, iwarp.Options{}).URL(builtin, 0), rig.Options(t, initiator.Options{Provider: provider}))
		wantError(t, err, regpool.ErrDeviceTooSmall)
		wantText(t, err.Error(), "builtin: ", c.initiator)

		_, err = target.Start(portalOn(provider, memory))
		wantError(t, err, regpool.ErrDeviceTooSmall)
		wantText(t, err.Error(), "builtin: ", c.target)
	}

	_, err := initiator.Dial(t.Context(), serveOnDevice(t, memory, iwarp.Options{}).URL(builtin, 0), rig.Options(t, initiator.Options{Registration: regpool.Type1Window}))
	wantError(t, err, regpool.ErrDeviceTooSmall)
	wantText(t, err.Error(), "builtin: ", "no type 1 memory windows")
}

// countingProvider counts the bytes that are registered through the endpoints which it resolves. It is
// its own device.
type countingProvider struct {
	verbs.Provider
	verbs.Device
	registered atomic.Int64
}

type (
	countingEndpoint struct {
		verbs.Endpoint
		provider *countingProvider
	}
	countingDomain struct {
		verbs.Domain
		registered *atomic.Int64
	}
	countingRegion struct {
		verbs.Region
		uncount func()
	}
)

func (p *countingProvider) Resolve(ctx context.Context, addr netip.AddrPort) (verbs.Endpoint, error) {
	endpoint, err := p.Provider.Resolve(ctx, addr)
	if err == nil {
		p.Device = endpoint.Device()
	}
	return countingEndpoint{endpoint, p}, err
}

func (e countingEndpoint) Device() verbs.Device { return e.provider }

func (p *countingProvider) NewDomain() (verbs.Domain, error) {
	domain, err := p.Device.NewDomain()
	return countingDomain{domain, &p.registered}, err
}

func (d countingDomain) Register(memory []byte, access verbs.Access) (verbs.Region, error) {
	region, err := d.Domain.Register(memory, access)
	d.registered.Add(int64(len(memory)))
	return countingRegion{region, func() { d.registered.Add(-int64(len(memory))) }}, err
}

func (r countingRegion) Close() error {
	r.uncount()
	return r.Region.Close()
}

func TestBuffersAreRegisteredForAsLongAsThePortalListens(t *testing.T) {
	const buffers = 64*mib + arena.UnpinnedReserve
	provider := &countingProvider{Provider: iwarp.New(iwarp.Options{})}
	server := rig.Serve(t, portalOn(provider, rig.Memory(t, mib)))
	equal(t, "bytes registered at start-up", provider.registered.Load(), buffers)

	withPortal := server.Config
	server.Config.Portals = []target.Portal{{Address: "127.0.0.2:0"}}
	_, err := server.Reload(server.Config)
	rig.Check(t, err)
	equal(t, "bytes registered without the portal", provider.registered.Load(), 0)
	_, err = server.Reload(withPortal)
	rig.Check(t, err)
	equal(t, "bytes registered when it is back", provider.registered.Load(), buffers)
	rig.Check(t, server.Close())
	equal(t, "bytes registered at the end", provider.registered.Load(), 0)
}
