package target

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/goiser/goiser/internal/arena"
	"github.com/goiser/goiser/internal/diskstate"
	"github.com/goiser/goiser/internal/logqueue"
	"github.com/goiser/goiser/internal/reactor"
	"github.com/goiser/goiser/iser"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/target/internal/ioq"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/ibv"
)

var errStopped = errors.New("the server is stopping")

// Server is a running set of portals and targets. It is safe for concurrent use.
type Server struct {
	log      *zap.Logger
	peerLog  *zap.Logger // A rate-limited log, for what initiators can cause at will or many disks can cause at once.
	stateDir *os.File
	buffers  *arena.Arena
	acceptor *iser.Acceptor
	polling  ibv.Polling
	reactors *reactor.Pool

	ctx     context.Context // Cancelling it ends every connection.
	cancel  context.CancelCauseFunc
	running sync.WaitGroup // Listeners and connections.
	logins  chan struct{}  // Holds a token for each connection that has no session with a target.

	prepared chan struct{} // Closed once Config.Prepare has returned.

	catalog  atomic.Pointer[catalog] // Replaced under mu, so that no session starts on a dropped disk.
	stopping atomic.Bool
	spilled  atomic.Int64

	ruleLimiters ruleLimiters

	storage    storageTable
	drains     drains
	identities sync.Map // From a disk's name to its lun.Defaults, if there is no state directory.

	changeable  context.Context // Cancelling it makes a reload give up.
	stopChanges context.CancelFunc
	// changing holds a token during a reload or Close, and guards what follows.
	changing chan struct{}
	devices  verbs.Provider
	closed   bool

	diskChanges      sync.WaitGroup // Counts the running calls of SetDisk and RemoveDisk. It is added to under mu.
	hostsByInitiator sync.Map       // From a folded name to its *host. It changes under mu.

	mu            sync.Mutex
	granting      bool // Whether hosts have their grants, as they do once Config.Prepare has returned.
	hosts         map[string]*host
	added         map[string]*addedDisk
	changingDisks map[string]chan struct{} // By disk, while SetDisk or RemoveDisk changes it.
	lastSession   uint64
	connections   map[*connection]struct{}
	sessions      map[sessionKey]*connection
	lostLUNs      map[sessionKey]lostLUNs // Kept past a lost connection, until a logout or the next reload.
	lastTSIH      uint16
	lastLogin     time.Time
	pastTraffic   trafficTotals       // The counters of sessions that have ended.
	hostTraffic   map[string]*tallies // By the name in HostStatus.
	loginFailures map[string]uint64
	rdmaErrors    uint64
}

// Start opens the disks, and returns once the portals listen.
func Start(config Config) (*Server, error) {
	if err := config.Check(); err != nil {
		return nil, err
	}
	memory, err := arena.Map(tcpBuffers+arena.UnpinnedReserve, arena.AnyNode)
	if err != nil {
		return nil, err
	}
	s := &Server{
		log: logqueue.Wrap(cmp.Or(config.Logger, zap.NewNop())), buffers: arena.New(memory, arena.UnpinnedReserve),
		acceptor: iser.NewAcceptor(commandWindow),
		logins:   make(chan struct{}, maxLogins), changing: make(chan struct{}, 1),
		drains:      drains{last: map[any]chan struct{}{}},
		connections: map[*connection]struct{}{}, sessions: map[sessionKey]*connection{},
		hosts: map[string]*host{}, added: map[string]*addedDisk{}, changingDisks: map[string]chan struct{}{}, prepared: make(chan struct{}),
		ruleLimiters: ruleLimiters{byKey: map[ruleKey]*ruleLimiter{}},
		pastTraffic:  trafficTotals{}, hostTraffic: map[string]*tallies{}, loginFailures: map[string]uint64{}, polling: config.polling(),
	}
	s.peerLog = s.log.WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core {
		return zapcore.NewSamplerWithOptions(core, time.Second, logBurst, 0)
	}))
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	s.changeable, s.stopChanges = context.WithCancel(s.ctx)
	s.storage = storageTable{scheduler: ioq.NewScheduler(s.log), log: s.log, byBackend: map[backend.Backend]*storage{}}
	s.reactors = reactor.NewPool(s.peerLog, func(takeOver func()) reactor.Companion { return s.storage.scheduler.NewRunner(takeOver) })
	s.catalog.Store(&catalog{config: Config{StateDir: config.StateDir, HugePages: config.HugePages}})
	s.acceptor.HugePages = config.HugePages
	if config.HugePages {
		arena.UseHugePages(memory)
	}
	if config.StateDir != "" {
		s.stateDir, err = diskstate.Lock(config.StateDir)
		err = inField(err, "StateDir")
	}
	if err == nil {
		_, err = s.Reload(config)
	}
	if err == nil && config.Prepare != nil {
		err = config.Prepare(s)
	}
	if err != nil {
		_ = s.Close() // The cause is the better error.
		return nil, err
	}
	s.answerLogins()
	s.running.Go(s.retryPortals)
	return s, nil
}

// Addrs returns the address of each portal that listens, in the order of the configuration.
func (s *Server) Addrs() (addrs []netip.AddrPort) {
	for _, p := range s.catalog.Load().portals {
		addrs = append(addrs, p.addr)
	}
	return addrs
}

func (s *Server) addedDisks() (disks []*disk) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, added := range s.added {
		disks = append(disks, added.disk)
	}
	return disks
}

func (s *Server) registered() []*connection {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.connections))
}

// wakeAll makes every connection look at the catalog, and at whether the server is stopping.
func (s *Server) wakeAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.connections {
		c.member.Wake()
	}
}
