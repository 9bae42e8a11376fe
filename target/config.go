// Package target serves disks over iSCSI and iSER from inside a Go program.
//
// Open a backend for each disk (package [github.com/goiser/goiser/target/backend]), list the disks in a
// [Config], and call [Start]. The [Server] runs until [Server.Shutdown] or [Server.Close], after which you close
// the backends. Servers share nothing, so a process may have several.
//
// There are two ways to change a running server. [Server.Reload] replaces the whole configuration, and sessions
// that it still allows carry on. [Server.SetDisk], [Server.SetHost] and [Server.Export] each change one thing,
// at a cost that does not grow with the number of disks. [Server.Status] reports the sessions, the disks and
// their counters.
package target

import (
	"net/netip"

	"go.uber.org/zap"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/ibv"
	"github.com/goiser/goiser/verbs/iwarp"
)

// Transport is a way to carry SCSI commands, named as in a URL.
type Transport = iscsi.Transport

// The transports.
const (
	TCP     = iscsi.TCP     // iscsi://
	ISER    = iscsi.ISER    // iser://, on an RDMA device.
	ISERTCP = iscsi.ISERTCP // iser+tcp://, on the built-in provider.
)

// Credentials are a CHAP user name and its secret. The zero value means none.
type Credentials = iscsi.Credentials

// Config describes a server. The server keeps its slices and maps, so leave them unchanged.
type Config struct {
	// Portals is where to listen. Without any, it is 127.0.0.1:3260.
	Portals []Portal
	Targets []Target

	// DiscoveryCHAP is what an initiator must prove before it may list targets, and
	// DiscoveryMutualCHAP what the server then proves if asked.
	DiscoveryCHAP, DiscoveryMutualCHAP Credentials

	// StateDir keeps the disks' identities and persistent reservations, and belongs to one server at
	// a time. Without it, identities last until the server stops, and APTPL is refused.
	StateDir string
	// Logger defaults to silence. A reload does not change it. If it blocks, the server goes on, and
	// queues or drops its entries.
	Logger *zap.Logger

	// GuardLUNs makes a reload to this configuration fail with [ErrLUNInUse] if a logged-in host would
	// find a disk with another [Disk.Name] or stored identity behind one of its LUNs. That includes a LUN
	// which an earlier reload has taken from the host, since the host may still have its device.
	GuardLUNs bool

	// AllowDegraded lets [Start] go on without a disk or portal that it cannot open, and [Status] then gives the
	// cause. Such a disk reports that it is not ready until a reload opens it. Such a portal is tried again every
	// second. Start still fails if no portal can listen. A reload still fails on a fault of any disk or portal
	// that was not already down.
	AllowDegraded bool

	// Prepare, if set, is called by [Start] before any login is answered. It is for restoring hosts,
	// disks and exports, so that no returning initiator finds them missing. Its error fails Start.
	Prepare func(*Server) error

	// CPUs, if set, are the processors that serve sessions. Each gets one reactor, as the load needs it.
	CPUs []int
	// HugePages asks for transparent huge pages under the data buffers.
	HugePages bool
	// Polling is how the machine's RDMA devices are polled. The default suits each device.
	Polling ibv.Polling
}

// polling returns the way of polling of a configuration that has been checked, in its usual spelling.
func (c *Config) polling() ibv.Polling {
	polling, _ := ibv.ParsePolling(string(c.Polling))
	return polling
}

// Portal is an address to listen on. All of a server's portals form one portal group.
type Portal struct {
	// Address is host:port. An empty host is every address, a missing port is 3260, and port 0
	// picks a free one.
	Address string
	// Transports defaults to all that the address and the machine allow.
	Transports []Transport
	// Advertise is the host or host:port that discovery gives out, where that is not Address.
	Advertise string

	// Builtin configures the provider behind iser+tcp.
	Builtin iwarp.Options
	// Provider, if set, serves iser in place of the machine's RDMA devices.
	Provider verbs.Provider
}

// Target is a named set of disks.
type Target struct {
	Name  string
	Disks []Disk
	// Access says who may log in. Only the rules that match an initiator's name and address count. If the first
	// of those has no CHAP, the initiator gets that rule. Otherwise it must authenticate, and gets the first
	// matching rule whose CHAP credentials it proves. Without rules the target is open to all, which is allowed
	// only if every portal is on a loopback address.
	Access []Rule
	// Redirect, if set, is the host:port to which initiators are sent once they have authenticated.
	Redirect string
	// Exports makes this the target under which hosts find their exports. At most one may have it. With
	// neither disks nor rules, it admits only hosts.
	Exports bool
}

// Disk is a logical unit.
type Disk struct {
	// LUN is 0 to 16383.
	LUN uint16
	// Name is what the disk's identity and reservations are stored under. It defaults to the
	// target's name and the LUN. Entries with the same Name are one disk, and may differ only in LUN.
	Name string
	// Backend stays the caller's, to close once the server has let go of it. With none, the disk is
	// listed and reports that it is not ready. A reload recognises a backend with ==, so use a pointer.
	Backend backend.Backend
	// BlockSize is 512 or 4096. The default is 512, but with a state directory a disk that [IsNew]
	// takes the SectorSize of its backend, and keeps that.
	BlockSize int
	// PhysicalBlockSize is a power of two, and at least the block size. The default is the backend's.
	PhysicalBlockSize int
	ReadOnly          bool
	// AllowShrink lets a reload find the backend smaller than it was.
	AllowShrink bool
	// Serial and NAA each replace that part of the generated identity.
	Serial string
	NAA    []byte
	// Limit is shared by all sessions, of all hosts. Changing it disturbs none of them.
	Limit Limit
}

// Rule admits initiators to a target. The zero Rule admits anyone to every disk.
type Rule struct {
	// Initiator and Network, where set, must both match.
	Initiator string
	Network   netip.Prefix
	// CHAP is what the initiator must prove, and MutualCHAP what the target then proves if asked.
	CHAP, MutualCHAP Credentials
	// PreviousCHAP, if set, is accepted as well as CHAP, while a secret is being changed. An initiator
	// that proves it is answered with PreviousMutualCHAP, or without that with MutualCHAP.
	PreviousCHAP, PreviousMutualCHAP Credentials
	// LUNs, if not nil, limits the initiator to these disks. Each key is a LUN as the initiator sees it, and its
	// value is the [Disk.LUN]: {0: 7} shows only disk 7, as LUN 0.
	LUNs map[uint16]uint16
	// ReadOnly lets the initiator read its disks, and change nothing that another can see: neither
	// their data, nor their reservations or settings. ReadOnlyLUNs does the same for some of them,
	// by the initiator's numbers.
	ReadOnly     bool
	ReadOnlyLUNs []uint16
	// Limit applies to each initiator name separately. That name's sessions under this rule share it.
	Limit Limit
}
