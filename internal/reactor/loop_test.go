package reactor

import (
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const timeout = time.Minute

// probe is a member whose input is the bytes of a pipe.
type probe struct {
	*Member
	t                  *testing.T
	pipe               [2]int
	polled             bool
	turns, arms, rests int
	read               int
	onTurn             func(now time.Time) Outcome
}

func newProbe(t *testing.T) *probe {
	p := &probe{Member: NewMember(), t: t}
	check(t, unix.Pipe2(p.pipe[:], unix.O_NONBLOCK|unix.O_CLOEXEC))
	t.Cleanup(func() {
		unix.Close(p.pipe[0])
		unix.Close(p.pipe[1])
	})
	return p
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (p *probe) send(text []byte) {
	if _, err := unix.Write(p.pipe[1], text); err != nil {
		p.t.Error(err)
	}
}

func (p *probe) Turn(now time.Time) Outcome {
	p.turns++
	if p.onTurn != nil {
		return p.onTurn(now)
	}
	var one [1]byte
	if n, _ := unix.Read(p.pipe[0], one[:]); n == 1 {
		p.read++
		return Worked
	}
	return Idle
}

func (p *probe) Arm() {
	p.arms++
	if err := p.Watch(Interest{FD: p.pipe[0], Readable: true, Polled: p.polled}); err != nil {
		p.t.Error(err)
	}
}

func (p *probe) Rest() { p.rests++ }

// newLoop returns a loop in which the probes have had their first turns.
func newLoop(t *testing.T, budget *CPUBudget, probes ...*probe) *Loop {
	l, err := NewLoop(budget)
	check(t, err)
	for _, p := range probes {
		l.Add(p.Member, p)
	}
	t.Cleanup(func() {
		for _, p := range probes {
			p.Leave()
		}
		l.Close()
	})
	l.Round()
	return l
}

// driveUntil fails the test if only a deadline ends a sleep.
func driveUntil(t *testing.T, l *Loop, done func() bool) {
	t.Helper()
	alarm := time.AfterFunc(timeout, l.Interrupt)
	for outcome := l.Round(); !done(); outcome = l.Round() {
		l.Pace(outcome)
		if !alarm.Reset(timeout) {
			t.Fatal("a wake-up was lost")
		}
	}
	alarm.Stop()
}

func TestOnlyMembersWithInputGetTurns(t *testing.T) {
	busy, light, idle := newProbe(t), newProbe(t), newProbe(t)
	l := newLoop(t, nil, busy, light, idle)
	before := idle.turns
	busy.send(make([]byte, 1000))
	light.send([]byte{1})
	driveUntil(t, l, func() bool { return light.read == 1 })
	if busy.read > 2 {
		t.Errorf("one member had %d turns before another had its first", busy.read)
	}
	driveUntil(t, l, func() bool { return busy.read == 1000 })
	if idle.turns != before {
		t.Errorf("an idle member had %d turns", idle.turns-before)
	}
}

func TestNoWakeIsLost(t *testing.T) {
	for name, budget := range map[string]*CPUBudget{"parked": nil, "on its thread": {processors: 2}} {
		t.Run(name, func(t *testing.T) {
			p, asks := newProbe(t), make(chan struct{})
			l := newLoop(t, budget, p)
			defer close(asks)
			go func() {
				for range asks {
					p.Wake()
				}
			}()
			for range 3000 {
				before := p.turns
				asks <- struct{}{}
				l.Pace(Worked)
				driveUntil(t, l, func() bool { return p.turns > before })
			}
		})
	}
}

func TestDeadlinesComeInOrder(t *testing.T) {
	probes := []*probe{newProbe(t), newProbe(t), newProbe(t), newProbe(t)}
	l, start := newLoop(t, nil, probes...), time.Now()
	var order []int
	for i, p := range probes {
		deadline := start.Add(time.Duration(len(probes)-i) * 2 * time.Millisecond)
		p.SetDeadline(start.Add(time.Hour))
		p.SetDeadline(deadline)
		p.onTurn = func(now time.Time) Outcome {
			order = append(order, i)
			if now.Before(deadline) {
				t.Errorf("member %d had its turn early", i)
			}
			return Idle
		}
	}
	probes[1].Leave()
	driveUntil(t, l, func() bool { return len(order) == 3 })
	if !slices.Equal(order, []int{3, 2, 0}) {
		t.Errorf("the turns went to %v", order)
	}
}

func TestPolledMemberIsArmedAndRestsBeforeSleep(t *testing.T) {
	p := newProbe(t)
	p.polled = true
	l := newLoop(t, nil, p)
	l.now, p.lastWork = time.Time{}, time.Now().Add(time.Hour) // However slow the machine, it has just worked.
	p.recent, l.recent = true, append(l.recent, p.Member)
	p.Schedule()
	arms, turns := p.arms, p.turns
	for range 5 {
		l.Round()
	}
	if p.arms != arms || p.turns != turns+5 {
		t.Fatalf("in 5 rounds a busy member had %d turns, and was armed %d times", p.turns-turns, p.arms-arms)
	}
	p.lastWork = time.Now()
	if _, _, idle := l.Export(); !idle || p.arms != arms+1 || p.rests != 1 {
		t.Errorf("idle is %v, after %d calls of Arm and %d of Rest", idle, p.arms-arms, p.rests)
	}
}

func TestExportedDescriptorFollowsInputAndWake(t *testing.T) {
	p := newProbe(t)
	l := newLoop(t, nil, p)
	for _, rouse := range []func(){p.Wake, func() { p.send([]byte{1}) }, l.Interrupt, p.Wake} {
		l.Round()
		l.Round()
		fd, _, idle := l.Export()
		readable := func() bool {
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			return n == 1
		}
		if !idle || readable() {
			t.Fatal("there is work before any was made")
		}
		rouse()
		if !readable() {
			t.Fatal("the descriptor does not show the work")
		}
	}
}

func TestWakeReachesAMemberThatHasLeft(t *testing.T) {
	p := newProbe(t)
	newLoop(t, nil, p)
	p.Wake()
	p.Leave()
	for range 100 {
		deadline := time.Now().Add(timeout)
		p.Await(deadline)
		if time.Now().After(deadline) {
			t.Fatal("a wake-up was lost")
		}
		go p.Wake()
	}
}

func TestRoundsAllocateNothing(t *testing.T) {
	p, one := newProbe(t), []byte{1}
	p.onTurn = func(now time.Time) Outcome {
		p.SetDeadline(now.Add(time.Hour))
		if n, _ := unix.Read(p.pipe[0], one); n == 1 {
			return Worked
		}
		return Idle
	}
	l := newLoop(t, NewCPUBudget(), p)
	if n := testing.AllocsPerRun(1000, func() {
		p.send(one)
		p.Wake()
		l.Pace(l.Round())
	}); n > 0 {
		t.Errorf("a round allocates %v times", n)
	}
}

func TestPollingBacksOff(t *testing.T) {
	const sleeps = 10 * maxSkips
	p, now, polls := pacer{budget: &CPUBudget{processors: 2}}, time.Now(), 0
	defer p.leave()
	for range sleeps {
		p.worked(now, true)
		if p.polls(now) {
			polls++
			if p.polls(now.Add(pollTime)) {
				t.Fatal("a poll outlasts its time")
			}
		}
	}
	if polls < sleeps/(maxSkips+1) || polls > 3*sleeps/maxSkips {
		t.Errorf("it polled in vain before %d of %d sleeps", polls, sleeps)
	}
	for !p.polls(now) {
		continue
	}
	p.worked(now, true)
	if !p.polls(now) || p.misses != 0 {
		t.Error("finding work does not bring polling back")
	}
}

func TestLoopsLeaveAProcessorForOthers(t *testing.T) {
	budget, now := &CPUBudget{processors: 2}, time.Now()
	a, b := pacer{budget: budget}, pacer{budget: budget}
	a.worked(now, true)
	b.worked(now, true)
	if a.keepsThread() || a.polls(now) {
		t.Error("it keeps the last free processor")
	}
	b.leave()
	if !a.keepsThread() {
		t.Error("it gives up a processor that nobody needs")
	}
	budget.processors = 1
	if a.keepsThread() || !a.polls(now) {
		t.Error("on the only processor it must poll, and then park")
	}
	a.serves = true
	if !a.keepsThread() {
		t.Error("a reactor parks though more work is likely")
	}
	a.worked(now, false)
	if a.polls(now) || a.keepsThread() {
		t.Error("it polls while a member waits for another goroutine")
	}
}
