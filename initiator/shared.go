package initiator

import (
	"context"
	"sync"
)

// shared is the part of a queue that any goroutine may use. It has no pointer to the [owner]: code that
// needs the owner's state posts a function to the mailbox, and the owner runs it.
type shared struct {
	options   Options // These do not change once the queue is open.
	mailbox   mailbox
	status    status
	identity  firstIdentity
	registrar registrar
	wake      func() // This ends the owner's sleep.

	// Logins, inspections, fences and takeovers block, so each runs in a goroutine of its own. Closing the
	// queue calls stop, which ends the background context, and then waits for those goroutines.
	background context.Context
	stop       context.CancelFunc
	goroutines sync.WaitGroup
}
