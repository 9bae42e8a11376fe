package test

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/rig"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/iwarp"
)

func serveOnDevice(t *testing.T, disk backend.Backend, options iwarp.Options) *rig.Server {
	config := rig.Disks(disk)
	config.Portals = []target.Portal{{Address: "127.0.0.1:0", Builtin: options}}
	return rig.Serve(t, config)
}

func commandsServed(server *rig.Server) (commands uint64) {
	for _, traffic := range server.Status().Traffic {
		commands += traffic.Commands
	}
	return commands
}

// The built-in provider breaks the connection if one of its limits is passed.
func TestTinyDevice(t *testing.T) {
	const chunk, requests = 16 * kib, 20
	tiny := func(l *verbs.Limits) {
		l.MaxRequests, l.MaxTransfer, l.MaxReadsIn, l.MaxReadsOut = requests, chunk, 1, 1
	}
	plain := func(l *verbs.Limits) { tiny(l); l.MaxWindows, l.MaxSpans = 0, 1 }
	for name, c := range map[string]struct {
		initiator, target func(*verbs.Limits)
		registration      regpool.Strategy
	}{
		"initiator":                 {tiny, nil, regpool.Window},
		"target":                    {nil, tiny, regpool.Window},
		"both":                      {tiny, tiny, regpool.Window},
		"no windows and no gathers": {plain, plain, regpool.PerCommand},
	} {
		t.Run(name, func(t *testing.T) {
			memory := rig.Memory(t, 32*mib)
			server := serveOnDevice(t, memory, iwarp.Options{Limits: c.target})
			disk := rig.Dial(t, server.URL(builtin, 0), initiator.Options{Depth: 64, Provider: iwarp.New(iwarp.Options{Limits: c.initiator})})
			equal(t, "registration", disk.Info().Registration, c.registration)

			data := rig.Random(1, mib)
			put(t, disk, data)
			rig.Same(t, "the disk", contents(t, memory, 0, mib), data)
			rig.Same(t, "a read", contents(t, disk, 0, mib), data)
			if c.initiator != nil {
				equal(t, "the largest transfer", disk.Info().MaxTransfer, chunk)
				equal(t, "the queue is shorter", disk.Info().Depth < requests/3, true)
				rig.Eventually(t, "each chunk is a command", func() bool { return commandsServed(server) >= 2*mib/chunk })
			}
			io := rig.StartLoad(t, disk, 32, 4*kib, 100*kib)
			io.Advance(t, 200)
			io.Stop(t)
			equal(t, "reconnects", reconnects(disk), 0)
		})
	}
}

func TestDeviceTooSmall(t *testing.T) {
	for name, small := range map[string]func(*verbs.Limits){
		"work requests": func(l *verbs.Limits) { l.MaxRequests = 4 },
		"completions":   func(l *verbs.Limits) { l.MaxCompletions = 8 },
		"transfers":     func(l *verbs.Limits) { l.MaxTransfer = 4 * kib },
	} {
		t.Run(name, func(t *testing.T) {
			server := serveOnDevice(t, rig.Memory(t, mib), iwarp.Options{})
			options := initiator.Options{Provider: iwarp.New(iwarp.Options{Limits: small})}
			_, err := initiator.Dial(t.Context(), server.URL(builtin, 0), rig.Options(t, options))
			wantError(t, err, regpool.ErrDeviceTooSmall)

			server = serveOnDevice(t, rig.Memory(t, mib), iwarp.Options{Limits: small})
			_, err = initiator.Dial(t.Context(), server.URL(builtin, 0), rig.Options(t, initiator.Options{}))
			equal(t, "the small target refuses", err != nil, true)
			rig.Eventually(t, "the target says why", func() bool { return strings.Contains(server.Log.String(), "too small") })
			awaitReleased(t, server)
		})
	}
}

func descriptors(t *testing.T) int {
	open, err := os.ReadDir("/proc/self/fd")
	rig.Check(t, err)
	return len(open)
}

func TestPoolIsWholeAfterADisconnect(t *testing.T) {
	eachTransport(t, func(t *testing.T, over transport) {
		disk := &rig.Stallable{Backend: rig.Memory(t, 64*mib)}
		server := serve(t, over, rig.Disks(disk))
		var baseline int
		for round := range scaled(8, 2) {
			rw := []string{"randwrite", "randread"}[round%2]
			bench := rig.Start(t, rig.Command(t, "iser-init", "bench", server.URL(over, 0),
				"--rw", rw, "--destroy-data", "--bs", "256k", "--depth", "32", "--time", "1m"))
			goal := commandsServed(server) + 64
			rig.Eventually(t, "the load runs", func() bool { return commandsServed(server) > goal })
			resume := disk.Stall(t)
			rig.Eventually(t, "buffers are on loan", func() bool {
				return disk.Waiting() > 0 && (server.Status().BuffersLent > 0 || onSIW()) // There they are not shared.
			})
			if round < 4 {
				resume()
			}
			bench.Kill()
			resume()
			awaitReleased(t, server)
			if round == 0 {
				baseline = descriptors(t)
			}
		}
		rig.Eventually(t, "no descriptor is left over", func() bool { return descriptors(t) <= baseline })
		io := rig.StartLoad(t, rig.Dial(t, server.URL(over, 0), initiator.Options{}), 8, 256*kib)
		io.Advance(t, 16)
		io.Stop(t)
	})
}

func TestPoolIsWholeAfterACutAtAnyByte(t *testing.T) {
	eachTCPTransport(t, func(t *testing.T, over transport) {
		server := rig.Serve(t, rig.Disks(rig.Memory(t, 16*mib)))
		proxy := rig.NewProxy(t, server.Address)
		disk := rig.Dial(t, urlOf(over, proxy.Address, 0), initiator.Options{})
		io := rig.StartLoad(t, disk, 16, 4*kib, 12*kib, 300*kib)
		for i := range 24 {
			proxy.CutAfter(rig.Direction(i%2), 1+i*i*i*37)
			rig.Eventually(t, "the initiator is back", func() bool { return reconnects(disk) > i })
			io.Advance(t, 16)
		}
		io.Stop(t)
		rig.Check(t, disk.Close())
		awaitReleased(t, server)
	})
}

// Both ends run in this process, so one count covers both.
func TestNoAllocations(t *testing.T) {
	eachTransport(t, func(t *testing.T, over transport) {
		memory := rig.Memory(t, 16*mib)
		server := serve(t, over, rig.Disks(memory, &rig.Stallable{Backend: memory}))
		var options initiator.Options
		if onSIW() {
			options.Registration = regpool.Static // Without windows, the default registers memory for each command.
		}
		checkNoAllocations(t, server, over, options)
		if over == tcp || onSIW() {
			return
		}
		options.Registration = regpool.Type1Window
		if over == builtin {
			options.Provider = iwarp.New(iwarp.Options{Quirks: iwarp.Quirks{Type1Windows: true}})
		}
		t.Run("type 1 windows", func(t *testing.T) { checkNoAllocations(t, server, over, options) })
	})
}

func checkNoAllocations(t *testing.T, server *rig.Server, over transport, options initiator.Options) {
	for _, c := range []struct {
		name             string
		lun, depth, size int
	}{
		{"one at a time", 0, 1, 4 * kib},
		{"deep and large", 0, 32, scaled(128*kib, 12*kib)},
		{"on the workers", 1, 32, 4 * kib},
	} {
		for name, op := range map[string]initiator.Op{"read": initiator.OpRead, "write": initiator.OpWrite} {
			t.Run(fmt.Sprint(c.name, "/", name), func(t *testing.T) {
				queue, err := initiator.OpenQueue(t.Context(), server.URL(over, c.lun), c.depth*c.size, rig.Options(t, options))
				rig.Check(t, err)
				defer queue.Close()
				requests := make([]initiator.Request, c.depth)
				for i := range requests {
					requests[i] = initiator.Request{Op: op, Offset: int64(i * c.size), Data: queue.Memory()[i*c.size:][:c.size]}
				}
				// Queues grow to their size, and the runtime allocates for itself now and then.
				var counts []uint64
				for len(counts) < 10 {
					counts = append(counts, allocations(t, queue, requests, 1000))
					if counts[len(counts)-1] == 0 {
						return
					}
				}
				t.Fatalf("allocations in each run of 1,000 I/Os: %v", counts)
			})
		}
	}
}

func allocations(t *testing.T, queue *initiator.Queue, requests []initiator.Request, ios int) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for i := range requests {
		queue.Submit(&requests[i])
	}
	for finished := 0; finished < ios; {
		done, err := queue.Wait(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		for _, request := range done {
			if request.Err != nil {
				t.Fatal(request.Err)
			}
			finished++
			if finished+len(requests) <= ios {
				queue.Submit(request)
			}
		}
	}
	runtime.ReadMemStats(&after)
	return after.Mallocs - before.Mallocs
}
