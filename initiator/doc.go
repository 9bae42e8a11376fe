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
// Opening fails at once if the disk cannot be reached. After that, I/O waits while a lost session is
// restored or another path takes over, and fails only after [Options.FailAfter]. Before I/O resumes, the
// initiator makes sure that the lost session's writes can no longer land; see [Options.FenceAfter]. It
// sends no I/O to a disk whose identity has changed.
package initiator
