// Package initiator uses remote disks over iSER and iSCSI, from user space.
//
// A disk is named by a URL, whose scheme picks the transport; see [ParseURL]. There are two ways to
// use one:
//
//   - [Dial] returns a [Disk], an [io.ReaderAt] and [io.WriterAt] that takes any buffer at any
//     offset from any goroutine. It costs a copy and a hand-off per call.
//   - [OpenQueue] returns the [Queue] beneath it. One goroutine submits requests on the queue's own
//     memory and polls for them, with no copy, hand-off or allocation.
//
// Opening fails at once if the disk cannot be reached. From then on failures are ridden out: I/O
// pauses while sessions are restored or another path takes over, and fails only after
// [Options.FailAfter]. A lost session's writes are ended before any other is sent, and no I/O goes
// to a disk whose identity has changed.
package initiator
