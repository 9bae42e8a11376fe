package iser

import (
	"bytes"
	"errors"
	"net/netip"
	"os"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/iscsi/movertest"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/ibv"
	"github.com/goiser/goiser/verbs/iwarp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// setup describes a connection. It is on the guest's device if there is one that has the strategy and
// no limits are given, and else on the built-in provider.
type setup struct {
	strategy          regpool.Strategy
	localInvalidation bool
	initiator, target func(*verbs.Limits)
	wishes            func(*iscsi.Wishes)
}

type connection struct {
	*movertest.Pair
	terms  Terms
	target *target
}

func (s setup) providers(t testing.TB) (dialling, accepting verbs.Provider, addr netip.Addr) {
	deviceLacksIt := s.strategy == regpool.Type1Window && os.Getenv("LAB_RDMA") == "siw"
	if ip := os.Getenv("LAB_IP"); ip != "" && s.initiator == nil && s.target == nil && !deviceLacksIt {
		p, err := ibv.New(ibv.Options{})
		must(t, err)
		return p, p, netip.MustParseAddr(ip)
	}
	quirks := iwarp.Quirks{Type1Windows: s.strategy == regpool.Type1Window}
	return iwarp.New(iwarp.Options{Limits: s.initiator, Quirks: quirks}), iwarp.New(iwarp.Options{Limits: s.target}), netip.MustParseAddr("127.0.0.1")
}

// connect also checks, when the test ends, that everything can be freed: a provider refuses to close
// a domain in which a region or a window is left.
func (s setup) connect(t testing.TB) connection {
	const commands = 32
	dialling, accepting, addr := s.providers(t)
	listener, err := accepting.Listen(netip.AddrPortFrom(addr, 0))
	must(t, err)
	defer listener.Close()
	memory, err := arena.Map(movertest.MemorySize, arena.AnyNode)
	must(t, err)
	acceptor := NewAcceptor(commands)
	t.Cleanup(func() { must(t, errors.Join(acceptor.Close(), arena.Unmap(memory))) })

	var server Target
	accepted := make(chan error, 1)
	go func() {
		endpoint, err := listener.Accept()
		if err == nil {
			server, _, err = acceptor.Accept(t.Context(), endpoint)
		}
		accepted <- err
	}()
	endpoint, err := dialling.Resolve(t.Context(), listener.Addr())
	must(t, err)
	client, terms, err := Dial(t.Context(), endpoint, DialOptions{Commands: commands, Strategy: s.strategy, Buffers: memory})
	must(t, err)
	must(t, <-accepted)
	t.Cleanup(func() { must(t, errors.Join(client.Close(), server.Close())) })

	if l := server.(*target); len(l.ring) != loginReceives || l.pool.Slot(1) != nil || l.bufferDomain.buffers != nil {
		t.Error("the target has registered more than a login needs")
	}
	c := connection{Pair: movertest.Join(t, client, server, memory, s.wishes), terms: terms, target: server.(*target)}
	c.target.invalidates = c.target.invalidates && !s.localInvalidation
	return c
}

func noWindows(l *verbs.Limits) { l.MaxWindows = 0 }

func tiny(l *verbs.Limits) {
	l.MaxRequests, l.MaxSpans, l.MaxTransfer, l.MaxReadsIn, l.MaxReadsOut = 16, 1, 13000, 1, 1
}

func TestTransfers(t *testing.T) {
	for name, s := range map[string]setup{
		"Window":            {},
		"LocalInvalidation": {localInvalidation: true},
		"PerCommand":        {strategy: regpool.PerCommand},
		"Type1Window":       {strategy: regpool.Type1Window},
		"Static":            {strategy: regpool.Static},
		"NoWindows":         {initiator: noWindows, target: noWindows},
		"TinyInitiator":     {initiator: tiny},
		"TinyTarget":        {target: tiny},
		"AllSolicited":      {wishes: func(w *iscsi.Wishes) { w[iscsi.ImmediateData], w[iscsi.InitialR2T] = iscsi.No, iscsi.Yes }},
		"DataOut":           {wishes: func(w *iscsi.Wishes) { w[iscsi.ImmediateData], w[iscsi.InitialR2T] = iscsi.No, iscsi.No }},
		"ImmediateAndDataOut": {wishes: func(w *iscsi.Wishes) {
			w[iscsi.TargetRecvDataSegmentLength], w[iscsi.InitialR2T] = 4096, iscsi.No
		}},
	} {
		t.Run(name, func(t *testing.T) { s.connect(t).Transfers() })
	}
}

func TestNoAllocation(t *testing.T) {
	for name, s := range map[string]setup{"Remote": {}, "Local": {localInvalidation: true}, "Type1": {strategy: regpool.Type1Window}} {
		t.Run(name, func(t *testing.T) {
			c := s.connect(t)
			if c.terms.Plan.Strategy == regpool.PerCommand { // A registration is an allocation.
				c = setup{strategy: regpool.Static}.connect(t)
			}
			c.NoAllocation()
		})
	}
}

// The target keeps a finished command's key and uses it again. The case with a static key shows that the attempt
// would succeed if the key were still valid.
func TestKeyIsDeadAfterItsCommand(t *testing.T) {
	const size = 16 << 10
	for name, s := range map[string]setup{
		"RemoteInvalidation": {},
		"LocalInvalidation":  {localInvalidation: true},
		"PerCommand":         {strategy: regpool.PerCommand},
		"Type1Window":        {strategy: regpool.Type1Window},
		"StaticLives":        {strategy: regpool.Static},
	} {
		for direction, flags := range map[string]iscsi.Flags{"Read": iscsi.Reads, "Write": iscsi.Writes} {
			t.Run(name+"/"+direction, func(t *testing.T) {
				c := s.connect(t)
				if windows := c.target.endpoint.Device().Limits().MaxWindows > 0; c.terms.RemoteInvalidation != (windows && s.strategy == "") {
					t.Errorf("settled on %+v", c.terms)
				}
				var kept header
				c.Intercept = func(slot iscsi.Slot, _ iscsi.PDU) bool {
					kept = c.target.tasks[slot].keys
					return false
				}
				c.Start(flags, 0, size)
				must(t, c.Finish())

				// Either transfer would make the two equal.
				ours, theirs := c.Memory[size-8:size], c.target.Buffers().Memory()[arena.MaxBuffer-8:arena.MaxBuffer]
				copy(ours, "a secret")
				copy(theirs, "intruder")
				id, _ := c.target.Reserve(iscsi.OpNOPIn)
				if slot := c.target.pool.Slot(int(id)); flags == iscsi.Reads {
					slot.Write(theirs, verbs.Remote{Key: kept.read.Key, Address: verbs.Address(ours)})
				} else {
					slot.Read(theirs, verbs.Remote{Key: kept.write.Key, Address: verbs.Address(ours)})
				}
				err := c.Until(func() bool { return bytes.Equal(ours, theirs) })
				if lives := err == nil || bytes.Equal(ours, theirs); lives != (s.strategy == regpool.Static) {
					t.Errorf("the initiator has %q and the target %q, after %v", ours, theirs, err)
				}
			})
		}
	}
}

func TestCloseUnderLoadFreesEverything(t *testing.T) {
	for _, strategy := range []regpool.Strategy{regpool.Window, regpool.Type1Window, regpool.PerCommand} {
		t.Run(string(strategy), func(t *testing.T) {
			c := setup{strategy: strategy}.connect(t)
			for i := range 32 {
				c.Start([]iscsi.Flags{iscsi.Reads, iscsi.Writes}[i%2], i<<16, 1<<16)
			}
			must(t, c.Until(func() bool { return c.InFlight < 32 }))
		})
	}
}

// An aborted write may be fetching, or waiting for the one Read that the device allows.
func TestAbandonedWritesGiveBackTheirSlots(t *testing.T) {
	c := setup{target: tiny}.connect(t)
	var held []iscsi.Slot
	c.Intercept = func(slot iscsi.Slot, _ iscsi.PDU) bool {
		held = append(held, slot)
		return false
	}
	for i := range 3 {
		c.Start(iscsi.Writes, i<<18, 1<<18)
	}
	must(t, c.Until(func() bool { return len(held) == 3 }))
	for _, slot := range held {
		c.Target.Release(slot)
	}
	must(t, c.Until(func() bool { return c.Lent() == 0 }))
	for slot := range iscsi.Slot(3) {
		c.Initiator.Release(slot + 1)
	}
	must(t, c.Finish())
	c.Transfers()
}

func TestTinyDeviceGetsShortQueueAndChunks(t *testing.T) {
	got := setup{initiator: tiny}.connect(t).Initiator.Capacity()
	if want := (iscsi.Capacity{Commands: 2, Spare: 2, Transfer: 12288}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestTooSmallDeviceIsRefused(t *testing.T) {
	endpoint, err := iwarp.New(iwarp.Options{Limits: func(l *verbs.Limits) { l.MaxRequests = 10 }}).
		Resolve(t.Context(), netip.MustParseAddrPort("127.0.0.1:0"))
	must(t, err)
	if _, _, err := Dial(t.Context(), endpoint, DialOptions{}); !errors.Is(err, regpool.ErrDeviceTooSmall) {
		t.Errorf("got %v, want ErrDeviceTooSmall", err)
	}
}

func TestRemoteInvalidationNeedsBothEnds(t *testing.T) {
	without := func(l *verbs.Limits) { l.NoRemoteInvalidation = true }
	for name, s := range map[string]setup{"Initiator": {initiator: without}, "Target": {target: without}} {
		t.Run(name, func(t *testing.T) {
			c := s.connect(t)
			if c.terms.RemoteInvalidation || c.terms.Plan.Strategy != regpool.Window {
				t.Errorf("settled on %+v", c.terms)
			}
			c.Transfers()
		})
	}
}

// pinningDevice is a device whose registrations count against the limit on locked memory.
type pinningDevice struct {
	verbs.Device
	name string
}

func (d pinningDevice) Name() string { return d.name }

func (d pinningDevice) Limits() verbs.Limits {
	limits := d.Device.Limits()
	limits.PinsMemory = true
	return limits
}

func TestRetainedDevicesDivideLockedMemory(t *testing.T) {
	endpoint, err := iwarp.New(iwarp.Options{}).Resolve(t.Context(), netip.MustParseAddrPort("127.0.0.1:0"))
	must(t, err)
	a := NewAcceptor(32)
	a.lockedMemory = 8 << 20
	t.Cleanup(func() { must(t, a.Close()) })
	for _, name := range []string{"first", "second"} {
		release, err := a.Retain(pinningDevice{endpoint.Device(), name})
		must(t, err)
		t.Cleanup(func() { must(t, release()) })
	}
	must(t, a.RegisterBuffers())
	for device, s := range a.domains {
		if got := len(s.buffers.Bytes()); got != 2<<20 {
			t.Errorf("%s has %d bytes of buffers, want a quarter of the limit", device.Name(), got)
		}
	}
}

func TestCheckLockedMemory(t *testing.T) {
	for limit, want := range map[int]string{64 << 10: "needs 2048 KiB", 8 << 20: "limited to 8192 KiB", 1 << 30: ""} {
		note, err := (&Acceptor{lockedMemory: limit}).CheckLockedMemory()
		if errors.Is(err, verbs.ErrLockedMemory) {
			note = err.Error()
		}
		if !strings.Contains(note, want) || want == "" && note != "" {
			t.Errorf("limit %d: got %q, want %q", limit, note, want)
		}
	}
}
