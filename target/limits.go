package target

import "time"

// The limits on logins. Those on their size and rounds are in package iscsi.
const (
	loginTimeout = 15 * time.Second
	// maxLogins bounds the connections that have not logged in to a target. While a newcomer waits
	// for a place, those older than crowdedLoginTimeout are ended.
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
	// unitQuota is what one session's commands to one disk may hold. A session may hold twice that,
	// and all sessions' commands to one disk half of the buffers, so a stalled disk leaves room for others.
	unitQuota = 8 << 20
	// maxSpill is the unsolicited data, of all sessions, that may wait for a buffer. Past it, a write
	// is answered BUSY.
	maxSpill = 32 << 20
)

// logBurst is how often in a second the same message is logged.
const logBurst = 20
