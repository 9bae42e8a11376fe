package wait

import (
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func newWaiter(t *testing.T) *Waiter {
	w, err := New()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(w.Close)
	return w
}

// park fails the test if only the deadline ends the sleep.
func park(t *testing.T, w *Waiter) {
	deadline := time.Now().Add(time.Minute)
	if w.Park(deadline); !time.Now().Before(deadline) {
		t.Fatal("a wake-up was lost")
	}
}

func TestNoWakeIsLost(t *testing.T) {
	w, turns := newWaiter(t), make(chan struct{})
	go func() {
		for range turns {
			w.Wake()
		}
	}()
	defer close(turns)
	for range 5000 {
		for turns <- struct{}{}; !w.Woken(); {
			park(t, w)
		}
	}
	w.Close()
	w.Wake()
}

func TestWatchIsOneShot(t *testing.T) {
	w := newWaiter(t)
	r, pipe, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	go pipe.Close()
	for range 2 {
		if err := w.Watch(Interest{FD: int(r.Fd()), Readable: true}); err != nil {
			t.Fatal(err)
		}
		park(t, w)
		deadline := time.Now().Add(5 * time.Millisecond)
		if w.Park(deadline); time.Now().Before(deadline) {
			t.Error("the descriptor woke twice")
		}
	}
}

func TestExportedDescriptorFollowsWake(t *testing.T) {
	w := newWaiter(t)
	for range 3 {
		w.Export() // Takes the last round's event.
		fd, idle := w.Export()
		readable := func() bool {
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			return n == 1
		}
		if !idle || readable() {
			t.Fatal("there is work before Wake")
		}
		if w.Wake(); !readable() || !w.Woken() || w.Woken() {
			t.Fatal("Wake must show on the descriptor, and once in Woken")
		}
	}
}

func TestSpinningIsBounded(t *testing.T) {
	crowd, now := &Crowd{spinRoom: 1}, time.Now()
	s, spins := crowd.Join(), 0
	for range 10 * retryEvery {
		if s.Spin(now) {
			spins++
			if s.Spin(now.Add(spinTime)) {
				t.Fatal("a spin outlasts its time")
			}
		}
	}
	if spins != maxMisses+9 {
		t.Errorf("an idle owner spun %d times", spins)
	}
	other := crowd.Join()
	if s.Spin(now) {
		t.Error("it spins on the last free processor")
	}
	other.Leave()
	s.Spin(now)
	if s.Worked(time.Now()); !s.Spin(now) || s.misses != 0 {
		t.Error("finding work does not bring spinning back")
	}
}

func TestDozingIsForOneThatHasJustWorked(t *testing.T) {
	w, crowd := newWaiter(t), &Crowd{dozeRoom: 1}
	r, pipe, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	pipe.Close()
	s, ready := crowd.Join(), []Interest{{FD: int(r.Fd()), Readable: true}}
	if s.Doze(w, ready, time.Minute) {
		t.Error("it dozes before any work")
	}
	if s.Worked(time.Now()); !s.Doze(w, ready, time.Minute) {
		t.Error("a descriptor that is ready does not end the doze")
	}
	if w.Wake(); !s.Doze(w, nil, time.Minute) || !w.Woken() {
		t.Error("Wake does not end the doze")
	}
	for s.Doze(w, nil, time.Minute) { // A signal may end one.
	}
	if s.Doze(w, ready, time.Minute) {
		t.Error("it dozes again after a doze has run out")
	}
	crowd.Join()
	if s.Worked(time.Now()); s.Doze(w, ready, time.Minute) {
		t.Error("it dozes on the last free processor")
	}
}
