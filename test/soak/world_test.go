package soak

import (
	"cmp"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/verified"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/iwarp"
)

// The LUNs of the server in this process.
const (
	fileLUN = iota
	memoryLUN
	stallableLUN
	contestedLUN // Two hosts fence each other on it.
	spareLUN     // Comes and goes.
)

// world is two targets and their clients. One target lives in this process and is never restarted,
// so that a leak would add up. The other is a process, to be changed through its API and killed.
type world struct {
	t        *testing.T
	random   *rand.Rand
	slowness time.Duration // What the initiators' timeouts are multiplied by.
	doing    string
	provider verbs.Provider // The clients', if they are to behave as a card does.

	kernel    *kernel
	cluster   *cluster
	server    *rig.Server
	errors    *rig.Output
	file      *backend.File
	stallable *rig.Stallable

	process        *rig.Process
	processAddress string
	administrator  *administrator
	changes        struct{ Made, Kills, Unanswered int }

	clients, proxied, stalled []*client
	recovery                  struct{ Retries, Timeouts, Reconnects int64 }
}

func newWorld(t *testing.T, random *rand.Rand, card *iwarp.Options) *world {
	w := &world{t: t, random: random, slowness: 1, processAddress: rig.FreeAddress(t)}
	const disks = 4
	count := cmp.Or(*sessions, 4*disks)
	if guest.Here() || card != nil {
		count = cmp.Or(*sessions, 2*disks)
	}
	if guest.Here() {
		w.slowness = 5
	}
	if count < 2*disks {
		t.Fatalf("%d sessions leave some faults without a victim; give at least %d", count, 2*disks)
	}
	size := int64(count/disks+1) * regionSize
	w.kernel = newKernel(t, card == nil, size)
	open := func(name string, options backend.FileOptions) *backend.File {
		file, err := backend.OpenFile(rig.FileIn(t, w.kernel.dir, name, size), options)
		rig.Check(t, err)
		t.Cleanup(func() { file.Close() })
		return file
	}
	w.file, w.stallable = open("direct", backend.FileOptions{Direct: true}), &rig.Stallable{Backend: open("stallable", backend.FileOptions{})}
	memory := rig.Memory(t, size)
	config := rig.Disks(w.file, memory, w.stallable, open("contested", backend.FileOptions{}))
	config.StateDir = rig.MemoryDir(t)
	renamed := &config.Targets[0].Disks[fileLUN] // Its clients must know it under any name.
	renamed.Serial, renamed.NAA = "soak", []byte{0x30, 7: 1}
	config.Logger, w.errors = rig.Logger(t, "target")
	config.Logger = config.Logger.WithOptions(zap.IncreaseLevel(zap.ErrorLevel))
	config.Portals = []target.Portal{{Address: "127.0.0.1:0"}}
	config.Targets[0].Access = []target.Rule{{Initiator: rig.InitiatorName}}
	onTCP := []string{"iscsi", "iser+tcp"}
	if card != nil {
		config.Portals[0].Builtin, w.provider, onTCP = *card, iwarp.New(*card), []string{"iser+tcp"}
	}
	schemes := onTCP
	if host := cmp.Or(*rdmaHost, os.Getenv("LAB_IP")); host != "" && card == nil {
		config.Portals = append(config.Portals, target.Portal{Address: net.JoinHostPort(host, "0"), Transports: []target.Transport{target.ISER}})
		schemes = append([]string{"iser"}, onTCP...)
	}
	w.server = rig.Serve(t, config)

	path := rig.FileIn(t, rig.MemoryDir(t), "disk", size)
	behind := path
	if server := w.kernel.fileServer; server != nil {
		path, behind = server.Path, server.Behind
	}
	stateDir, pool := rig.MemoryDir(t), filepath.Join(w.kernel.dir, "pool")
	rig.Check(t, os.Mkdir(pool, 0o700))
	w.process = rig.ServeProcess(t, "--listen", w.processAddress, "--iqn", rig.TargetName, "--log-level", "error", "--state-dir", stateDir, "--pool", pool, path)
	behindProcess, err := os.Open(behind)
	rig.Check(t, err)
	t.Cleanup(func() { behindProcess.Close() })

	for i := range count {
		disk, place := i%disks, i/disks
		c := &client{
			world: w, isid: initiator.NewISID(), load: verified.New(*seed+uint64(i), int64(place)*regionSize, depth),
			storage: []io.ReaderAt{w.file, memory, w.stallable, behindProcess}[disk],
		}
		scheme, address, lun := schemes[place%len(schemes)], w.server.Address, disk
		switch {
		case c.storage == behindProcess:
			scheme, address, lun = onTCP[place%len(onTCP)], w.processAddress, 0
		case scheme == "iser":
			address = w.server.Addrs()[1].String()
		}
		if scheme != "iser" && (place/len(schemes)+disk)%2 == 0 {
			c.proxy = rig.NewProxy(t, address)
			address, w.proxied = c.proxy.Address, append(w.proxied, c)
		}
		if disk == stallableLUN {
			w.stalled = append(w.stalled, c)
		}
		c.url, w.clients = url(scheme, address, lun), append(w.clients, c)
	}
	w.administrator = newAdministrator(w, stateDir, pool, onTCP)
	t.Cleanup(w.abandon)
	for _, c := range w.clients {
		c.start()
	}
	w.cluster = newCluster(w)
	return w
}

func url(scheme, address string, lun int) string {
	return fmt.Sprintf("%s://%s/%s/%d", scheme, address, rig.TargetName, lun)
}

// abandon ends the clients that a failure has left.
func (w *world) abandon() {
	for _, c := range w.clients {
		if c.queue != nil {
			c.queue.Abort()
			<-c.ended
			c.queue.Close()
		}
	}
}

func (w *world) pick(clients []*client) *client { return clients[w.random.IntN(len(clients))] }

// await waits for a condition, unless a client fails first.
func (w *world) await(what string, condition func() bool) {
	w.t.Helper()
	rig.Eventually(w.t, fmt.Sprintf("after %q, %s", w.doing, what), func() bool {
		if i := slices.IndexFunc(w.clients, (*client).hasEnded); i >= 0 {
			w.t.Fatalf("after %q, %s: %v", w.doing, w.clients[i].url, w.clients[i].failure)
		}
		return condition()
	})
}

// awaitProgress waits until each client has finished more requests than it had in flight.
func (w *world) awaitProgress(clients ...*client) {
	w.t.Helper()
	goals := make([]int64, len(clients))
	for i, c := range clients {
		goals[i] = c.load.Done() + 2*depth
	}
	for i, c := range clients {
		w.await(c.url+" goes on", func() bool { return c.load.Done() >= goals[i] })
	}
}

func (w *world) requests() (n int64) {
	for _, c := range w.clients {
		n += c.load.Done()
	}
	return n
}
