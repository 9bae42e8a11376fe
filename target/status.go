package target

import (
	"cmp"
	"encoding/hex"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/target/internal/lun"
	"github.com/goiser/goiser/target/internal/volume"
)

// Status is a server's state at one moment. Its counters run from Start.
type Status struct {
	// Connections includes those that have not logged in.
	Connections int `json:"connections"`
	// BuffersLent is the bytes of shared data buffers that sessions hold.
	BuffersLent   int               `json:"buffers_lent"`
	LoginFailures map[string]uint64 `json:"login_failures"`
	RDMAErrors    uint64            `json:"rdma_errors"`
	Portals       []PortalStatus    `json:"portals"`
	Sessions      []SessionStatus   `json:"sessions"`
	Hosts         []HostStatus      `json:"hosts"`
	Disks         []DiskStatus      `json:"disks"`
	// AddedDisks are those from [Server.SetDisk]. Each host has its own LUN for one, so theirs is zero.
	AddedDisks []DiskStatus `json:"added_disks"`
	Traffic    []Traffic    `json:"traffic"`
}

// PortalStatus describes a portal.
type PortalStatus struct {
	// Address is as the configuration gives it.
	Address string `json:"address"`
	// Local is what it listens on, if it serves any transport.
	Local netip.AddrPort `json:"local,omitzero"`
	// Transports are those that it serves now.
	Transports []Transport `json:"transports"`
	// Up is whether it serves all that it must. If it does not, Reason says why.
	Up     bool   `json:"up"`
	Reason string `json:"reason,omitempty"`
}

// SessionStatus describes a session with a target.
type SessionStatus struct {
	// ID is for [Server.EndSession]. No other session of this server has had it.
	ID uint64 `json:"id"`
	// Host is the name of the [Host] that has this initiator, if there is one.
	Host      string         `json:"host,omitempty"`
	Initiator string         `json:"initiator"`
	ISID      string         `json:"isid"`
	Target    string         `json:"target"`
	Transport Transport      `json:"transport"`
	Remote    netip.AddrPort `json:"remote"`
	Local     netip.AddrPort `json:"local"`
	Since     time.Time      `json:"since"`
	// Registration is how the target opens its own buffers, which only iWARP calls for.
	Registration       regpool.Strategy `json:"registration,omitempty"`
	RemoteInvalidation bool             `json:"remote_invalidation"`
	// Depth is how many commands may be in flight, and InFlight how many are.
	Depth    int `json:"depth"`
	InFlight int `json:"in_flight"`
	Counters
}

// Counters is what a session or a host has done. It counts commands as they are answered.
type Counters struct {
	Reads        uint64 `json:"reads"`
	Writes       uint64 `json:"writes"`
	Flushes      uint64 `json:"flushes"`
	Others       uint64 `json:"others"`
	BytesRead    uint64 `json:"bytes_read"`
	BytesWritten uint64 `json:"bytes_written"`
	// Errors and Throttled are as in [Traffic].
	Errors    uint64 `json:"errors"`
	Throttled uint64 `json:"throttled"`
	// These describe the [Latency] of reads, writes and flushes together. P99Latency is the bound of the
	// first bucket that has 99% of the samples, or zero if none has.
	LatencySamples uint64        `json:"latency_samples"`
	LatencySum     time.Duration `json:"latency_sum_ns"`
	MeanLatency    time.Duration `json:"mean_latency_ns"`
	P99Latency     time.Duration `json:"p99_latency_ns"`
}

// HostStatus describes a [Host], an initiator that a rule names, or any other initiator that is logged in.
type HostStatus struct {
	// Name is that of the Host, or else the initiator's in lower case.
	Name string `json:"name"`
	// Configured is whether it is a Host or a rule names it. Its counters then outlast its sessions.
	Configured bool `json:"configured"`
	// Limit is that of the Host, or of the first rule that names the initiator and has one.
	Limit    Limit `json:"limit"`
	Sessions int   `json:"sessions"`
	InFlight int   `json:"in_flight"`
	Counters
	// Traffic has an entry for each kind of command. It is empty until the host has sent any.
	Traffic []HostTraffic `json:"traffic"`
}

// HostTraffic is the [Traffic] of one host, to all of its disks.
type HostTraffic struct {
	Operation string  `json:"operation"`
	Commands  uint64  `json:"commands"`
	Bytes     uint64  `json:"bytes"`
	Errors    uint64  `json:"errors"`
	Throttled uint64  `json:"throttled"`
	Latency   Latency `json:"latency"`
}

// Reservations is who has registered with a disk, and who holds it.
type Reservations = lun.ReservationSummary

// DiskStatus describes one LUN of a target.
type DiskStatus struct {
	Target    string `json:"target"`
	LUN       uint16 `json:"lun"`
	Name      string `json:"name"`
	Size      int64  `json:"size"`
	BlockSize int    `json:"block_size"`
	Serial    string `json:"serial"`
	NAA       string `json:"naa"`
	// Ready is whether Health is HealthReady. If it is not, Reason says why.
	Ready        bool         `json:"ready"`
	Health       Health       `json:"health"`
	Reason       string       `json:"reason,omitempty"`
	Reservations Reservations `json:"reservations"`
	Limit        Limit        `json:"limit"`
}

// Health is how a disk's storage is doing.
type Health string

const (
	// HealthReady is a disk with nothing wrong.
	HealthReady Health = "ready"
	// HealthStalled is a disk whose storage has left a call unanswered for five seconds.
	HealthStalled Health = "stalled"
	// HealthFailed is a disk that has lost a flush, whose file was deleted or replaced, or whose
	// backend has panicked.
	HealthFailed Health = "failed"
	// HealthMissing is a disk without a backend.
	HealthMissing Health = "missing"
)

// Traffic counts the commands of one kind that have been answered.
type Traffic struct {
	Target string `json:"target"`
	LUN    uint16 `json:"lun"`
	// Exported is the name of a disk from [Server.SetDisk], whose LUN is then zero. Such a disk has
	// entries only for the kinds of command that it has had, and they go when it is removed.
	Exported  string    `json:"exported,omitempty"`
	Transport Transport `json:"transport"`
	// Operation is read, write, flush or other.
	Operation string `json:"operation"`
	Commands  uint64 `json:"commands"`
	Bytes     uint64 `json:"bytes"`
	// Errors counts the answers other than GOOD, unit attentions among them.
	Errors uint64 `json:"errors"`
	// Throttled counts the commands that a [Limit] has made wait, as their wait begins.
	Throttled uint64  `json:"throttled"`
	Latency   Latency `json:"latency"`
}

// Latency is the time from arrival to answer, of a sample of commands: the first of each batch.
type Latency struct {
	Samples uint64        `json:"samples"`
	Sum     time.Duration `json:"sum_ns"`
	Buckets []Bucket      `json:"buckets"`
}

// Bucket counts all the samples that took at most UpTo.
type Bucket struct {
	UpTo    time.Duration `json:"up_to_ns"`
	Samples uint64        `json:"samples"`
}

// Status returns the server's present state. It does not disturb the data path.
func (s *Server) Status() Status {
	current := s.catalog.Load()
	portals, disks := current.portalStatus(), current.status() // Logins need not wait for these.
	added := []DiskStatus{}
	for _, d := range s.addedDisks() {
		added = append(added, d.status(current.exports, 0))
	}
	slices.SortFunc(added, func(a, b DiskStatus) int { return cmp.Compare(a.Name, b.Name) })
	s.mu.Lock()
	status := Status{
		Connections: len(s.connections), BuffersLent: s.buffers.Lent() + s.acceptor.Lent(),
		LoginFailures: maps.Clone(s.loginFailures), RDMAErrors: s.rdmaErrors,
		Sessions: []SessionStatus{}, Portals: portals, Disks: disks, AddedDisks: added,
	}
	total, hosts := s.pastTraffic.clone(), s.configuredHosts()
	for _, c := range s.sessions {
		done := c.session.total()
		status.Sessions = append(status.Sessions, c.session.status(done))
		c.session.addTrafficTo(total)
		s.countSession(hosts, c.session, done)
	}
	s.readHostTraffic(hosts)
	s.mu.Unlock()
	sortSessions(status.Sessions)
	status.Traffic, status.Hosts = total.traffic(), hosts.status()
	return status
}

// Sessions is the part of [Server.Status] that describes the sessions, oldest first. Its cost does not
// depend on how many disks no session uses.
func (s *Server) Sessions() []SessionStatus {
	sessions := []SessionStatus{}
	s.mu.Lock()
	for _, c := range s.sessions {
		sessions = append(sessions, c.session.status(c.session.total()))
	}
	s.mu.Unlock()
	sortSessions(sessions)
	return sessions
}

func sortSessions(sessions []SessionStatus) {
	slices.SortFunc(sessions, func(a, b SessionStatus) int { return cmp.Or(a.Since.Compare(b.Since), a.Remote.Compare(b.Remote)) })
}

func (s *session) status(done *tallies) SessionStatus {
	var hostName string
	if h := s.server.hostOf(s.peer.name); h != nil {
		hostName = h.Name
	}
	return SessionStatus{
		ID: s.id, Host: hostName,
		Initiator: s.peer.name, ISID: hex.EncodeToString(s.key.isid[:]), Target: s.targetName,
		Transport: s.transport, Remote: s.remote, Local: s.local, Since: s.since,
		Registration: s.terms.Plan.Strategy, RemoteInvalidation: s.terms.RemoteInvalidation,
		Depth: s.capacity.Commands, InFlight: int(s.publishedInFlight.Load()), Counters: done.counters(),
	}
}

func (c *catalog) portalStatus() []PortalStatus {
	portals := make([]PortalStatus, len(c.configured))
	for i, p := range c.configured {
		portals[i] = PortalStatus{Address: p.Address, Transports: append([]Transport{}, p.transports...), Up: p.fault == nil}
		if len(p.transports) > 0 {
			portals[i].Local = p.addr
		}
		if p.fault != nil {
			portals[i].Reason = p.fault.Error()
		}
	}
	return portals
}

func (c *catalog) status() []DiskStatus {
	disks := []DiskStatus{}
	for _, t := range c.targets {
		for _, number := range slices.Sorted(maps.Keys(t.disks)) {
			disks = append(disks, t.disks[number].status(t, number))
		}
	}
	return disks
}

// DiskStatus describes the disk of a name, at a cost that does not depend on how many there are. It
// leaves out the target and the LUN.
func (s *Server) DiskStatus(name string) (_ DiskStatus, found bool) {
	s.mu.Lock()
	d := s.findDisk(name)
	s.mu.Unlock()
	if d == nil {
		return DiskStatus{}, false
	}
	return d.status(nil, 0), true
}

// status describes the disk as a LUN of t, which may be nil.
func (d *disk) status(t *servedTarget, number uint16) DiskStatus {
	identity, health := d.Identity(), d.storage.queue.Volume().Health()
	if d.fault != nil {
		health.Reason = d.fault.Error()
	}
	status := DiskStatus{
		LUN: number, Name: d.config.Name, Size: d.Size(), BlockSize: d.blockSize(),
		Serial: identity.Serial, NAA: hex.EncodeToString(identity.NAA),
		Ready: health.State == volume.Ready, Health: Health(health.State), Reason: health.Reason, Reservations: d.Reservations(),
		Limit: limitOf(d.limiter),
	}
	if t != nil {
		status.Target = t.Name
	}
	return status
}
