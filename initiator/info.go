package initiator

import (
	"time"

	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/ibv"
)

// Info describes a disk, and the session that carries its I/O. Sizes are in bytes.
type Info struct {
	Target        string    `json:"target"`
	LUN           int       `json:"lun"`
	Transport     Transport `json:"transport"`
	InitiatorName string    `json:"initiator_name"`

	Vendor   string `json:"vendor"`
	Product  string `json:"product"`
	Revision string `json:"revision"`
	Serial   string `json:"serial"`
	// NAA is the disk's worldwide name in hexadecimal, if it has one.
	NAA string `json:"naa"`

	Size              int64 `json:"size"`
	BlockSize         int   `json:"block_size"`
	PhysicalBlockSize int   `json:"physical_block_size"`
	// MaxTransfer is the most data in one command. Longer reads and writes are cut up.
	MaxTransfer int `json:"max_transfer"`
	// Depth is how many commands a session may have in flight.
	Depth      int  `json:"depth"`
	ReadOnly   bool `json:"read_only"`
	WriteCache bool `json:"write_cache"`
	Rotational bool `json:"rotational"`

	// Thin says that discarding frees space. Otherwise a discard is refused.
	Thin bool `json:"thin"`
	// MaxDiscard is the most that one command discards. Longer discards are cut up.
	MaxDiscard         int64 `json:"max_discard"`
	DiscardGranularity int64 `json:"discard_granularity"`
	// WriteSame says that zeroing sends no data; it works either way. ZeroingFrees says that it also
	// frees the space.
	WriteSame    bool `json:"write_same"`
	ZeroingFrees bool `json:"zeroing_frees"`
	// UnmappedReadsZeros says that the disk is thin, and promises zeros wherever it stores nothing (LBPRZ).
	UnmappedReadsZeros bool `json:"unmapped_reads_zeros"`

	HeaderDigest bool `json:"header_digest"`
	DataDigest   bool `json:"data_digest"`
	// Clock is the source of [Times.Completed], and empty without [Options.Timestamps].
	Clock verbs.Clock `json:"clock,omitempty"`

	// Device, Registration and Plan are set on iSER only.
	Device       string           `json:"device,omitempty"`
	Registration regpool.Strategy `json:"registration,omitempty"`
	// Polling is set on an RDMA device only.
	Polling ibv.Polling `json:"polling,omitempty"`
	// RemoteInvalidation says that the target invalidates each command's key with its response.
	RemoteInvalidation bool `json:"remote_invalidation"`
	Plan               Plan `json:"plan,omitzero"`
}

// Plan is how a session was fitted to its RDMA device.
type Plan struct {
	RequestsPerCommand int `json:"requests_per_command"`
	SendQueue          int `json:"send_queue"`
	ReceiveQueue       int `json:"receive_queue"`
	// ShortOfMemory says that the limit on locked memory cut the depth down.
	ShortOfMemory bool `json:"short_of_memory"`
}

// PathState says whether a path can carry I/O.
type PathState string

// The states of a path.
const (
	// PathActive carries I/O, or is ready to.
	PathActive PathState = "active"
	// PathNonOptimized works, but the target would rather have another used.
	PathNonOptimized PathState = "non-optimized"
	// PathStandby can be asked to take over.
	PathStandby PathState = "standby"
	// PathUnavailable is logged in, but does not lead to the disk now.
	PathUnavailable PathState = "unavailable"
	// PathConnecting is not logged in.
	PathConnecting PathState = "connecting"
	// PathClosed has been closed or aborted.
	PathClosed PathState = "closed"
)

func (s PathState) serves() bool { return s == PathActive || s == PathNonOptimized }

// PathStatus describes one session.
type PathStatus struct {
	// URL has no credentials.
	URL       string    `json:"url"`
	Transport Transport `json:"transport"`
	// ISID is in hexadecimal.
	ISID       string    `json:"isid"`
	State      PathState `json:"state"`
	Since      time.Time `json:"since"`
	Reconnects int       `json:"reconnects"`
	// Error is why the path does not work.
	Error string `json:"error,omitempty"`
}

// Stats counts what recovery has done.
type Stats struct {
	// Retries is how many commands were sent again, for any reason.
	Retries int64 `json:"retries"`
	// Timeouts is how many commands outlasted [Options.CommandTimeout].
	Timeouts   int64 `json:"timeouts"`
	Reconnects int64 `json:"reconnects"`
	// Fences is how many lost sessions were ended through another path.
	Fences int64 `json:"fences"`
	// Takeovers is how many times a standby path agreed to become active.
	Takeovers int64 `json:"takeovers"`
}
