package limits

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/test/internal/rig"
)

// expectShared has each peer read from a LUN, and checks that together they have kept to 400 IOPS.
func expectShared(t *testing.T, luns []uint16, peers ...peer) {
	t.Helper()
	const each, rate, burst = 120, 400, 40
	began := time.Now()
	for i, p := range peers {
		for range each {
			p.startRead(luns[i], block)
		}
	}
	for _, p := range peers {
		p.expect(scsi.StatusGood, each)
	}
	least := time.Duration(each*len(peers)-2*burst) * time.Second / rate
	if took := time.Since(began); took < least {
		t.Errorf("the reads took %v, and the limit allows no less than %v", took, least)
	}
}

func TestSessionsShareALimit(t *testing.T) {
	limit := target.Limit{IOPS: 400}
	t.Run("of a disk", func(t *testing.T) {
		s := newFixture(t)
		a, b := login(t, s.Address, "iqn.a"), login(t, s.Address, "iqn.b")
		a.read(0)
		s.limitDisk(limit)
		expectShared(t, []uint16{0, 0}, a, b)
	})
	t.Run("of a host", func(t *testing.T) {
		s := newFixture(t)
		first, second := login(t, s.Address, "iqn.a"), login(t, s.Address, "IQN.A2")
		first.read(0)
		s.limitHost("a", limit)
		expectShared(t, []uint16{0, 1}, first, second)
	})
	t.Run("of a rule", func(t *testing.T) {
		config := rig.Disks(rig.Memory(t, mib), rig.Memory(t, mib))
		config.Targets[0].Access = []target.Rule{{Limit: limit}}
		s := rig.ServeStateless(t, config)
		expectShared(t, []uint16{0, 1}, login(t, s.Address, "iqn.a"), login(t, s.Address, "IQN.A"))
	})
}

func TestEachInitiatorHasARulesLimitToItself(t *testing.T) {
	config := rig.Disks(rig.Memory(t, mib))
	config.Targets[0].Access = []target.Rule{{Limit: target.Limit{IOPS: 1}}}
	s := rig.ServeStateless(t, config)
	a, b := login(t, s.Address, "iqn.a"), login(t, s.Address, "iqn.b")
	for range window {
		a.startRead(0, block)
	}
	a.expect(scsi.StatusGood, 1)
	b.read(0)
	if host := hostIn(t, s.Status(), "iqn.b"); host.Throttled != 0 {
		t.Errorf("the other initiator had to wait: %+v", host.Counters)
	}
}

func TestLightSessionDoesNotQueueBehindAHeavyOne(t *testing.T) {
	s := newFixture(t)
	s.limitDisk(target.Limit{Bandwidth: 64 << 10})
	heavy, light := login(t, s.Address, "iqn.a"), login(t, s.Address, "iqn.b")
	for range window {
		heavy.startRead(0, mib) // Each takes 16 seconds.
	}
	heavy.expectSilence()
	for range 20 {
		light.read(0)
	}
	if reads := hostIn(t, s.Status(), "a").Reads; reads > 4 {
		t.Errorf("the light session had to wait for %d reads of the heavy one", reads)
	}
}

func TestReloadChangesLimitsAndDisturbsNothing(t *testing.T) {
	memory := rig.Memory(t, mib)
	configWith := func(ofDisk, ofRule target.Limit) target.Config {
		config := rig.Disks(memory)
		config.Portals = []target.Portal{{Address: "127.0.0.1:0"}}
		config.Targets[0].Disks[0].Limit, config.Targets[0].Access = ofDisk, []target.Rule{{Initiator: "iqn.a", Limit: ofRule}}
		return config
	}
	none := target.Limit{}
	s := rig.ServeStateless(t, configWith(none, none))
	a := login(t, s.Address, "iqn.a")
	for want, limited := range map[string]target.Config{
		"changed the limit of LUN 0 of ": configWith(blockingLimit(), none),
		"changed access to ":             configWith(none, blockingLimit()),
	} {
		preview, err := s.Preview(t.Context(), limited)
		rig.Check(t, err)
		a.read(0)
		changes, err := s.Reload(limited)
		if err != nil || !slices.Equal(changes, []string{want + rig.TargetName}) || !slices.Equal(changes, preview.Lines) {
			t.Fatalf("the reload gave %q, %v, and its preview %q", changes, err, preview.Lines)
		}
		a.startRead(0, block)
		a.expectSilence()
		_, err = s.Reload(configWith(none, none))
		rig.Check(t, err)
		a.expect(scsi.StatusGood, 1)
	}

	twice := configWith(blockingLimit(), none)
	twice.Targets[0].Disks = append(twice.Targets[0].Disks, target.Disk{LUN: 1, Name: "disk0", Backend: memory})
	for what, config := range map[string]target.Config{
		"a disk's negative limit":  configWith(target.Limit{IOPS: -1}, none),
		"a rule's negative limit":  configWith(blockingLimit(), target.Limit{Bandwidth: -1}),
		"one disk with two limits": twice,
	} {
		if _, err := s.Reload(config); err == nil {
			t.Errorf("%s was accepted", what)
		}
	}
	a.read(0)
}

func TestLowLimitsHaveAWarning(t *testing.T) {
	for limit, want := range map[target.Limit]string{
		{}:                                "",
		{IOPS: 13, Bandwidth: 13 * mib}:   "",
		{IOPS: 12}:                        "at 12 IOPS, a full window of 128 commands would wait 11s",
		{IOPS: 1000, Bandwidth: 12 * mib}: "would wait 11s",
		{Bandwidth: 1}:                    "would wait 37282h",
	} {
		if got := limit.Warning(); !strings.Contains(got, want) || (got == "") != (want == "") {
			t.Errorf("%+v gives %q, want %q", limit, got, want)
		}
	}
}

// Both ends run in this process, so one count covers both.
func TestWaitingAllocatesNothing(t *testing.T) {
	const depth, size, ios = 32, 4096, 1000
	for _, scheme := range []string{"iscsi", "iser+tcp"} {
		t.Run(scheme, func(t *testing.T) {
			s := newFixture(t)
			s.limitDisk(target.Limit{IOPS: 3000})
			s.limitHost("a", target.Limit{Bandwidth: 3000 * size})
			queue, err := initiator.OpenQueue(t.Context(), s.URL(scheme, 0), depth*size, rig.Options(t, initiator.Options{InitiatorName: "iqn.a"}))
			rig.Check(t, err)
			defer queue.Close()
			requests := make([]initiator.Request, depth)
			for i := range requests {
				requests[i] = initiator.Request{Op: initiator.OpWrite, Offset: int64(i * size), Data: queue.Memory()[i*size:][:size]}
				if i%2 == 0 {
					requests[i].Op = initiator.OpRead
				}
				queue.Submit(&requests[i])
			}
			// Queues grow to their size, and the runtime allocates for itself now and then.
			var counts []string
			for len(counts) < 15 {
				var before, after runtime.MemStats
				runtime.ReadMemStats(&before)
				for finished := 0; finished < ios; {
					done, err := queue.Wait(t.Context())
					rig.Check(t, err)
					for _, request := range done {
						rig.Check(t, request.Err)
						queue.Submit(request)
					}
					finished += len(done)
				}
				runtime.ReadMemStats(&after)
				if after.Mallocs == before.Mallocs {
					return
				}
				counts = append(counts, fmt.Sprint(after.Mallocs-before.Mallocs))
			}
			t.Errorf("allocations in each run of %d I/Os: %v", ios, counts)
		})
	}
}
