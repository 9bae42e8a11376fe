//go:build ceph

package rbd

/*
#cgo LDFLAGS: -lrados
#include <stdint.h>
#include <stdlib.h>
#include <rados/librados.h>

extern void goiserWatchNotified(uintptr_t, uint64_t, uint64_t, uint64_t, void *, size_t);
extern void goiserWatchFailed(uintptr_t);

static inline void notified(void *handle, uint64_t id, uint64_t cookie, uint64_t sender, void *data, size_t length) {
	goiserWatchNotified((uintptr_t)handle, id, cookie, sender, data, length);
}

static inline void failed(void *handle, uint64_t cookie, int err) { goiserWatchFailed((uintptr_t)handle); }

static inline int start_watch(rados_ioctx_t pool, const char *object, uint64_t *cookie, uintptr_t handle) {
	return rados_watch2(pool, object, cookie, notified, failed, (void *)handle);
}
*/
import "C"

import (
	"runtime/cgo"
	"sync"
	"unsafe"
)

// watch is a subscription to the notifications on one object.
//
// It calls librados itself, because go-ceph's Watcher has three faults. It holds a process-wide lock
// while it waits for the cluster, so one stalled image would silence all others. When unwatching
// fails, as it does for a blocklisted session, it leaves a pending callback blocked, and closing the
// image then waits for ever. When unwatching succeeds, a late callback can send on a closed channel.
type watch struct {
	session *session
	object  *C.char
	cookie  C.uint64_t
	handle  cgo.Handle

	accept    func(sender uint64, text []byte) bool
	onFailure func()
	answering sync.WaitGroup
}

// startWatch calls accept for each notification, on a goroutine of its own, and acknowledges the
// notification if that returns true. It calls onFailure, which must not block, when the cluster may
// have dropped the watch.
func startWatch(s *session, object string, accept func(sender uint64, text []byte) bool, onFailure func()) (*watch, error) {
	w := &watch{session: s, object: C.CString(object), accept: accept, onFailure: onFailure}
	w.handle = cgo.NewHandle(w)
	var cookie C.uint64_t
	if code := C.start_watch(w.pool(), w.object, &cookie, C.uintptr_t(w.handle)); code < 0 {
		w.free()
		return nil, fromCode(int(code))
	}
	w.cookie = cookie
	return w, nil
}

func (w *watch) pool() C.rados_ioctx_t { return C.rados_ioctx_t(w.session.pool.Pointer()) }

// goiserWatchNotified runs on the thread that completes all of the session's requests, so it must
// not wait for any of them.
//
//export goiserWatchNotified
func goiserWatchNotified(handle C.uintptr_t, id, cookie, sender C.uint64_t, data unsafe.Pointer, length C.size_t) {
	w, text := cgo.Handle(handle).Value().(*watch), C.GoBytes(data, C.int(length))
	w.answering.Go(func() {
		if w.accept(uint64(sender), text) {
			C.rados_notify_ack(w.pool(), w.object, id, cookie, nil, 0) // The sender copes with silence.
		}
	})
}

//export goiserWatchFailed
func goiserWatchFailed(handle C.uintptr_t) { cgo.Handle(handle).Value().(*watch).onFailure() }

// connected reports whether the cluster still has the watch.
func (w *watch) connected() bool { return C.rados_watch_check(w.pool(), w.cookie) >= 0 }

// end cancels the watch. When it returns, neither of the watch's functions is running or will run.
func (w *watch) end() {
	C.rados_unwatch2(w.pool(), w.cookie) // If this fails, librados has still forgotten the watch.
	w.free()
}

func (w *watch) free() {
	_ = w.session.conn.WatcherFlush() // It waits for queued callbacks, and fails only without a connection.
	w.answering.Wait()
	w.handle.Delete()
	C.free(unsafe.Pointer(w.object))
}
