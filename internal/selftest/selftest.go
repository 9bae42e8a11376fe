// Package selftest runs a target and an initiator against each other on one RDMA device, and reports
// whether the device carried their I/O correctly. It needs no disk and no second machine.
package selftest

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/ibv"
)

const (
	// waitTimeout bounds every wait for the device. Only a failing step reaches it.
	waitTimeout = 20 * time.Second
	// giveUpAfter is when a test that has failed stops starting steps, each of which may fail slowly.
	giveUpAfter = 2 * time.Minute
)

// Config says what to test.
type Config struct {
	// Address is this machine's address on the device.
	Address netip.Addr
	// Strategy and Polling, if set, are the only ones tried.
	Strategy regpool.Strategy
	Polling  ibv.Polling
	// LoadTime is how long each load runs.
	LoadTime time.Duration
	// NewProvider is [ibv.New], except in tests.
	NewProvider func(ibv.Options) (verbs.Provider, error)
	// Progress is called after each step, which is then the last in the report.
	Progress func(*Report)
}

// test is one run.
type test struct {
	Config
	report Report
	began  time.Time
	device verbs.Limits
}

// setup is a way to use the device.
type setup struct {
	provider verbs.Provider
	address  netip.Addr
	strategy regpool.Strategy
	polling  ibv.Polling
}

// Run carries out the steps, until ctx is done. A step that fails does not stop the others.
func Run(ctx context.Context, config Config) *Report {
	t := &test{Config: config, began: time.Now()}
	t.report.Address = config.Address
	var system unix.Utsname
	if unix.Uname(&system) == nil {
		t.report.Kernel = unix.ByteSliceToString(system.Release[:])
	}

	usual := setup{address: config.Address, polling: config.Polling}
	t.run(ctx, "device", setup{}, func(step *Step) error { return t.findDevice(ctx, &usual, step) })
	if len(t.report.Failures()) > 0 {
		return &t.report
	}
	for _, polling := range allOr(config.Polling, ibv.ExtendedPolling, ibv.LegacyPolling) {
		t.tryPolling(ctx, polling)
	}
	for _, load := range speedLoads() {
		t.run(ctx, "speed", usual, func(step *Step) error { return usual.measure(ctx, load, t.LoadTime, step) })
	}
	t.report.Passed = len(t.report.Failures()) == 0 && ctx.Err() == nil
	return &t.report
}

// allOr returns all, unless one has been chosen.
func allOr[T comparable](chosen T, all ...T) []T {
	if slices.Contains(all, chosen) {
		return []T{chosen}
	}
	return all
}

// run adds a step to the report. The check fills in what it finds.
func (t *test) run(ctx context.Context, name string, s setup, check func(*Step) error) {
	if ctx.Err() != nil {
		return
	}
	step := Step{Name: name, Registration: s.strategy, Polling: s.polling, Verdict: Passed}
	var err error = skip("earlier steps failed, and took too long")
	if len(t.report.Failures()) == 0 || time.Since(t.began) < giveUpAfter {
		err = check(&step)
	}
	if ctx.Err() != nil {
		err = skip("interrupted")
	}
	if errors.As(err, new(skip)) {
		step.Verdict, step.Detail = Skipped, err.Error()
	} else if err != nil {
		step.Verdict, step.Detail = Failed, err.Error()
	}
	if step.Verdict != Failed {
		step.Log = nil
	}
	t.report.Steps = append(t.report.Steps, step)
	t.Progress(&t.report)
}

// skip is the reason why a step did not run.
type skip string

func (s skip) Error() string { return string(s) }

// findDevice describes the device, and completes the setup that a user would get on it.
func (t *test) findDevice(ctx context.Context, usual *setup, step *Step) (err error) {
	if t.Address.IsUnspecified() {
		return fmt.Errorf("%w has the address %v; give the address of one, as `iser-init doctor` lists them", verbs.ErrNoDevice, t.Address)
	}
	if usual.provider, err = t.NewProvider(ibv.Options{Polling: usual.polling}); err != nil {
		return err
	}
	// Listening comes first because it fails for another machine's address, and sends nothing there.
	listener, err := usual.listen(usual.provider)
	if err != nil {
		return err
	}
	addr := listener.Addr()
	if err := listener.Close(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	endpoint, err := usual.provider.Resolve(ctx, addr)
	if err != nil {
		return err
	}
	defer endpoint.Close()

	device := endpoint.Device()
	about := ibv.Describe(device)
	t.device = device.Limits()
	t.report.Device, t.report.Driver, t.report.Firmware, t.report.RDMACore = device.Name(), about.Driver, about.Firmware, about.RDMACore
	if _, err := regpool.PlanFor(device, regpool.Needs{Role: regpool.Target}); err != nil {
		return err
	}
	plan, err := regpool.PlanFor(device, regpool.Needs{Role: regpool.Initiator, Strategy: t.Strategy})
	if err != nil {
		return err
	}
	if t.Strategy != "" && plan.Strategy != t.Strategy {
		return fmt.Errorf("%s lacks the memory windows for %s registration; leave the strategy out", device.Name(), t.Strategy)
	}
	usual.strategy, usual.polling = plan.Strategy, about.Polling
	step.Registration, step.Polling = usual.strategy, usual.polling
	step.Detail = "can be both a target and an initiator"
	return nil
}

func (s setup) listen(provider verbs.Provider) (verbs.Listener, error) {
	return provider.Listen(netip.AddrPortFrom(s.address, 0))
}

// tryPolling runs every step that depends on the way of polling.
func (t *test) tryPolling(ctx context.Context, polling ibv.Polling) {
	s := setup{address: t.Address, polling: polling}
	if err := t.openProvider(&s); err != nil {
		t.run(ctx, "all steps", s, func(*Step) error { return err })
		return
	}
	for _, s.strategy = range allOr(t.Strategy, regpool.Window, regpool.Type1Window, regpool.PerCommand, regpool.Static) {
		if plan, err := regpool.NewPlan(t.device, regpool.Needs{Strategy: s.strategy}); err != nil || plan.Strategy != s.strategy {
			t.run(ctx, "all steps", s, func(*Step) error { return skip("the device lacks that type of memory window") })
			continue
		}
		t.run(ctx, "mixed I/O", s, func(step *Step) error { return s.mixedIO(ctx, t.LoadTime, step) })
		t.run(ctx, "dead key", s, func(step *Step) error { return s.deadKey(ctx, step) })
		t.run(ctx, "disconnect", s, func(step *Step) error { return s.disconnectUnderLoad(ctx, step) })
	}
}

// openProvider gives a setup its provider, or skips a way of polling that the device lacks.
func (t *test) openProvider(s *setup) (err error) {
	if s.provider, err = t.NewProvider(ibv.Options{Polling: s.polling}); err != nil {
		return err
	}
	listener, err := s.listen(s.provider)
	if errors.Is(err, errors.ErrUnsupported) && s.polling == ibv.ExtendedPolling {
		return skip("the device has no extended completion queue")
	} else if err != nil {
		return err
	}
	return listener.Close()
}
