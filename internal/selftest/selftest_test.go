package selftest

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/ibv"
	"github.com/goiser/goiser/verbs/iwarp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func configFor(provider verbs.Provider, strategy regpool.Strategy) Config {
	return Config{
		Address: netip.MustParseAddr("127.0.0.1"), Strategy: strategy, Polling: ibv.LegacyPolling, LoadTime: time.Millisecond,
		NewProvider: func(ibv.Options) (verbs.Provider, error) { return provider, nil }, Progress: func(*Report) {},
	}
}

// stepsWith lists the steps that have a verdict, each with its strategy.
func stepsWith(report *Report, verdict Verdict) (names []string) {
	for _, step := range report.Steps {
		if step.Verdict == verdict {
			names = append(names, step.Name+"/"+string(step.Registration))
		}
	}
	return names
}

func TestSoundDevicePasses(t *testing.T) {
	for name, c := range map[string]struct {
		options iwarp.Options
		passed  int
		skipped []string
	}{
		"both kinds of window": {iwarp.Options{Quirks: iwarp.Quirks{Type1Windows: true, LatePlacement: true, NoInline: true}}, 16, []string{"dead key/static"}},
		"no windows": {
			iwarp.Options{Limits: func(l *verbs.Limits) { l.MaxWindows = 0 }}, 10,
			[]string{"all steps/window", "all steps/type1-window", "dead key/static"},
		},
	} {
		report := Run(t.Context(), configFor(iwarp.New(c.options), ""))
		if !report.Passed || len(stepsWith(report, Passed)) != c.passed || !slices.Equal(stepsWith(report, Skipped), c.skipped) {
			t.Errorf("%s: got %+v", name, report)
		}
		if last := report.Steps[len(report.Steps)-1]; last.IOPS <= 0 || last.BytesPerSecond <= last.IOPS {
			t.Errorf("%s: the last step has no speed: %+v", name, last)
		}
	}
}

// faulty is a provider whose accepting ends change each request as they post it.
type faulty struct {
	verbs.Provider
	spoil func(verbs.Request)
}

type (
	faultyListener struct {
		verbs.Listener
		spoil func(verbs.Request)
	}
	faultyEndpoint struct {
		verbs.Endpoint
		spoil func(verbs.Request)
	}
	faultyQueuePair struct {
		verbs.QueuePair
		spoil  func(verbs.Request)
		chains map[verbs.Chain][]verbs.Request
	}
)

func (f faulty) Listen(addr netip.AddrPort) (verbs.Listener, error) {
	listener, err := f.Provider.Listen(addr)
	return faultyListener{listener, f.spoil}, err
}

func (l faultyListener) Accept() (verbs.Endpoint, error) {
	endpoint, err := l.Listener.Accept()
	return faultyEndpoint{endpoint, l.spoil}, err
}

func (e faultyEndpoint) NewQueuePair(domain verbs.Domain, config verbs.QueueConfig) (verbs.QueuePair, error) {
	qp, err := e.Endpoint.NewQueuePair(domain, config)
	return faultyQueuePair{qp, e.spoil, map[verbs.Chain][]verbs.Request{}}, err
}

func (q faultyQueuePair) Prepare(requests ...verbs.Request) (verbs.Chain, error) {
	chain, err := q.QueuePair.Prepare(requests...)
	q.chains[chain] = requests
	return chain, err
}

func (q faultyQueuePair) Post(receives []verbs.Receive, chains []verbs.Chain) error {
	for _, chain := range chains {
		for _, request := range q.chains[chain] {
			q.spoil(request)
		}
	}
	return q.QueuePair.Post(receives, chains)
}

func TestMisplacedDataFails(t *testing.T) {
	const block, long = 512, 32 << 10
	for name, spoil := range map[string]func(verbs.Request){
		"by a Write": func(r verbs.Request) {
			if write, ok := r.(*verbs.Write); ok && len(write.From.Bytes) > long {
				write.From.Bytes = write.From.Bytes[block:]
			}
		},
		"by a Read": func(r verbs.Request) {
			if read, ok := r.(*verbs.Read); ok && len(read.To.Bytes) > long {
				read.To.Bytes = read.To.Bytes[block:]
			}
		},
	} {
		report := Run(t.Context(), configFor(faulty{iwarp.New(iwarp.Options{}), spoil}, regpool.Window))
		if failures := report.Failures(); report.Passed || len(failures) == 0 || failures[0].Name != "mixed I/O" || !strings.Contains(failures[0].Detail, "wrong data") {
			t.Errorf("%s: got %+v", name, report)
		}
	}
}

// leaky is a provider whose connecting ends never deregister a region before its domain is closed.
type leaky struct{ verbs.Provider }

type (
	leakyEndpoint struct{ verbs.Endpoint }
	leakyDevice   struct{ verbs.Device }
	leakyDomain   struct {
		verbs.Domain
		regions []verbs.Region
	}
	leakyRegion struct{ verbs.Region }
)

func (l leaky) Resolve(ctx context.Context, addr netip.AddrPort) (verbs.Endpoint, error) {
	endpoint, err := l.Provider.Resolve(ctx, addr)
	return leakyEndpoint{endpoint}, err
}

func (e leakyEndpoint) Device() verbs.Device { return leakyDevice{e.Endpoint.Device()} }

func (e leakyEndpoint) NewQueuePair(domain verbs.Domain, config verbs.QueueConfig) (verbs.QueuePair, error) {
	return e.Endpoint.NewQueuePair(domain.(*leakyDomain).Domain, config)
}

func (d leakyDevice) NewDomain() (verbs.Domain, error) {
	domain, err := d.Device.NewDomain()
	return &leakyDomain{Domain: domain}, err
}

func (d *leakyDomain) Register(memory []byte, access verbs.Access) (verbs.Region, error) {
	region, err := d.Domain.Register(memory, access)
	d.regions = append(d.regions, region)
	return leakyRegion{region}, err
}

func (d *leakyDomain) Close() (err error) {
	for _, region := range d.regions {
		err = errors.Join(err, region.Close())
	}
	return errors.Join(err, d.Domain.Close())
}

func (leakyRegion) Close() error { return nil }

func TestKeyThatOutlivesItsCommandFails(t *testing.T) {
	report := Run(t.Context(), configFor(leaky{iwarp.New(iwarp.Options{})}, regpool.PerCommand))
	if failed := stepsWith(report, Failed); !slices.Equal(failed, []string{"dead key/per-command"}) {
		t.Errorf("got %+v", report)
	}
}

func TestNoDeviceFails(t *testing.T) {
	missing, wildcard := configFor(nil, ""), configFor(iwarp.New(iwarp.Options{}), "")
	missing.NewProvider = func(ibv.Options) (verbs.Provider, error) { return nil, verbs.ErrNoDevice }
	wildcard.Address = netip.IPv4Unspecified()
	for _, config := range []Config{missing, wildcard} {
		report := Run(t.Context(), config)
		if report.Passed || len(report.Steps) != 1 || report.Steps[0].Verdict != Failed || !strings.Contains(report.Steps[0].Detail, "no RDMA device") {
			t.Errorf("got %+v", report)
		}
	}
}

func TestInterruptedTestDoesNotPass(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	config := configFor(iwarp.New(iwarp.Options{}), "")
	config.Progress = func(*Report) { cancel() }
	if report := Run(ctx, config); report.Passed || len(report.Steps) != 1 {
		t.Errorf("got %+v", report)
	}
}

func TestListenerAdmitsOnlyItself(t *testing.T) {
	device := iwarp.New(iwarp.Options{})
	own := newPrivateProvider(device)
	server, err := target.Start(target.Config{
		Portals: []target.Portal{{Address: "127.0.0.1:0", Transports: []target.Transport{target.ISER}, Provider: own}},
		Targets: []target.Target{{Name: targetName, Disks: []target.Disk{{Backend: backend.NewNull(1 << 20)}}}},
	})
	must(t, err)
	defer server.Close()
	dial := func(provider verbs.Provider) error {
		disk, err := initiator.Dial(t.Context(), server.URLs()[0], initiator.Options{InitiatorName: initiatorName, Provider: provider})
		if err != nil {
			return err
		}
		return disk.Close()
	}
	for _, stranger := range []verbs.Provider{device, newPrivateProvider(device)} {
		if err := dial(stranger); !errors.Is(err, verbs.ErrRefused) {
			t.Errorf("got %v, want a refusal", err)
		}
	}
	must(t, dial(own))
}
