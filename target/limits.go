package target

import "time"

// The limits on logins. Those on their size and rounds are in package iscsi.
const (
	loginTimeout = 15 * time.Second
	// maxLogins bounds the connections that have not logged in to a target. While a new connection waits for
	// room, those older than busyLoginTimeout are ended, unless some login has succeeded in that time.
	maxLogins        = 256
	busyLoginTimeout = 2 * time.Second
	// discoveryTimeout is the whole life of a discovery session.
	discoveryTimeout = time.Minute
	maxSessions      = 4096
)

// The limits on a session.
const (
	// commandWindow is the most commands in flight. A small device or little locked memory lowers it.
	commandWindow = 128
	// maxEcho is the most data that the reply to a ping repeats.
	maxEcho = 64 << 10

	// A silent initiator is pinged after pingInterval. It has peerTimeout to answer, and as long to send or take
	// any command's data.
	pingInterval = 15 * time.Second
	peerTimeout  = 30 * time.Second
	// logoutGrace is how long a stopping server waits for an initiator to log out.
	logoutGrace = 3 * time.Second
	// A session that has carried only probes for trimAfter rests, and gives back its spare memory.
	trimAfter = 5 * time.Second
)

// The limits on memory. Commands beyond them wait their turn.
const (
	// tcpBuffers is the data buffers of all iscsi:// sessions. Package iser has each device's.
	tcpBuffers = 96 << 20
	// unitQuota is what one session's commands to one disk may hold, and a session may hold twice
	// that. Package arena has the bounds that keep a stalled disk from taking the buffers of others.
	unitQuota = 8 << 20
	// maxSpill is the unsolicited data, of all sessions, that may wait for a buffer. Past it, a write
	// is answered BUSY. Up to keptSpill, its space is kept for reuse.
	maxSpill  = 384 << 20
	keptSpill = 16 << 20
	// maxThrottledSpill is how much of maxSpill the writes that wait for a Limit may use, and keep for reuse.
	maxThrottledSpill = 64 << 20
)

// maxWindowWait is the longest that a Limit may make a full window wait without a warning.
const maxWindowWait = 10 * time.Second

// The limits on waiting for storage.
const (
	// A reload waits sizeTimeout in all for the disks to give their sizes. Once only stalled disks are left, it
	// waits only stalledSizeTimeout for each further answer.
	sizeTimeout        = 2 * time.Second
	stalledSizeTimeout = 200 * time.Millisecond
	// closeTimeout is how long an ended session stays in the registry, and so delays a login that replaces it,
	// while disks still run its commands. Those commands keep their range locks after that, so the new session's
	// commands cannot overtake them.
	closeTimeout = time.Second
)

// logBurst is how often in a second the same message is logged.
const logBurst = 20
