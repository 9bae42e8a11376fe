package api

import (
	"net/netip"
	"time"
)

// Session is an initiator's login to a target, and what it has done since.
type Session struct {
	// ID is not given to another session until the server restarts.
	ID uint64 `json:"id"`
	// Host is the host of the API that has this initiator, if there is one.
	Host      string `json:"host,omitempty"`
	Initiator string `json:"initiator"`
	ISID      string `json:"isid"`
	Target    string `json:"target"`
	// Transport is "iscsi", "iser" or "iser+tcp".
	Transport string         `json:"transport"`
	Remote    netip.AddrPort `json:"remote"`
	Local     netip.AddrPort `json:"local"`
	Since     time.Time      `json:"since"`
	// Depth is how many commands may be in flight, and InFlight how many are.
	Depth    int `json:"depth"`
	InFlight int `json:"in_flight"`
	Counters
}

// Counters counts commands as they are answered.
type Counters struct {
	Reads        uint64 `json:"reads"`
	Writes       uint64 `json:"writes"`
	Flushes      uint64 `json:"flushes"`
	Others       uint64 `json:"others"`
	BytesRead    uint64 `json:"bytes_read"`
	BytesWritten uint64 `json:"bytes_written"`
	// Errors counts the answers other than GOOD, unit attentions among them.
	Errors uint64 `json:"errors"`
	// Throttled counts the commands that a limit has made wait.
	Throttled uint64 `json:"throttled"`
	// Latency runs from arrival to answer, for a sample of the reads, writes and flushes. P99Latency is
	// rounded up to 2 µs times a power of two, and is zero if it is over 17 seconds.
	LatencySamples uint64        `json:"latency_samples"`
	LatencySum     time.Duration `json:"latency_sum_ns"`
	MeanLatency    time.Duration `json:"mean_latency_ns"`
	P99Latency     time.Duration `json:"p99_latency_ns"`
}
