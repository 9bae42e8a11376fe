package target

import "time"

// The limits on logins. Those on their size and rounds are in package iscsi.
const (
	loginTimeout = 15 * time.Second
	// maxLogins bounds the connections that have not logged in to a target. While a newcomer waits
	// for a place, those older than crowdedLoginTimeout are ended, unless a login has succeeded since.
	maxLogins           = 256
	crowdedLoginTimeout = 2 * time.Second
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

	// A silent initiator is pinged after pingInterval. It has peerTimeout to answer, as it has to
	// send or take any command's data.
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
	// maxThrottledSpill is the part of that which writes may take, and keep for reuse, to wait for a Limit.
	maxThrottledSpill = 64 << 20
)

// windowPatience is the longest that a Limit may make a full window wait without a warning.
const windowPatience = 10 * time.Second

// The limits on waiting for storage.
const (
	// A reload waits sizePatience in all for the disks to give their sizes. Once only stalled ones are
	// left, it waits stalledSizePatience for the next.
	sizePatience        = 2 * time.Second
	stalledSizePatience = 200 * time.Millisecond
	// closePatience is how long a session that has ended stays in the registry while disks have its
	// commands. Those keep their range locks, so a successor's commands cannot overtake them.
	closePatience = time.Second
)

// logBurst is how often in a second the same message is logged.
const logBurst = 20
