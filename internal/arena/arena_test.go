package arena

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
)

// Each borrower waits only while it holds nothing, as a connection does, so all must finish.
func TestBorrowersNeverShareOrStarve(t *testing.T) {
	a := New(make([]byte, 3*MaxBuffer), MaxBuffer)
	inUse := make([]atomic.Bool, len(a.common.pages))
	mark := func(buffer []byte, used bool) {
		offset, _ := Offset(a.Memory(), buffer)
		for at := offset; at < offset+cap(buffer); at += 1 << pageShift {
			if inUse[at>>pageShift].Swap(used) == used {
				t.Errorf("the page at %d is lent twice", at)
			}
		}
	}
	var borrowers sync.WaitGroup
	for seed := range uint64(8) {
		borrowers.Go(func() {
			random, woken := rand.New(rand.NewPCG(seed, 0)), make(chan struct{}, 1)
			account := a.Open(Owner{seed % 6, seed % 3}, MaxBuffer, func() {
				select {
				case woken <- struct{}{}:
				default:
				}
			})
			defer account.Close()
			var held [][]byte
			giveBack := func(keep int) {
				for ; len(held) > keep; held = held[1:] {
					mark(held[0], false)
					account.Put(held[0])
				}
			}
			defer giveBack(0)
			for range 2000 {
				size := 1 + random.IntN(sizeOf(random.IntN(orders)))
				buffer := account.Get(size)
				if buffer == nil && random.IntN(4) == 0 {
					account.StopWaiting()
					continue
				}
				for ; buffer == nil; buffer = account.Get(size) {
					if len(held) == 0 {
						account.Trim()
						<-woken
					}
					giveBack(0)
				}
				mark(buffer, true)
				held = append(held, buffer)
				giveBack(random.IntN(8))
			}
		})
	}
	borrowers.Wait()
	for i := range uint64(3) {
		if a.Lent() != int(i)*MaxBuffer || a.Open(Owner{i, i}, MaxBuffer, nil).Get(MaxBuffer) == nil {
			t.Fatal("the arena is not whole again")
		}
	}
}

func TestQuota(t *testing.T) {
	account := New(make([]byte, 2*MaxBuffer), 0).Open(Owner{}, MaxBuffer, nil)
	buffer := account.Get(MaxBuffer/2 + 1)
	if len(buffer) != MaxBuffer/2+1 || account.Get(1) != nil {
		t.Fatal("a loan must count at its rounded size")
	}
	account.Put(buffer[:0])
	if account.Get(1) == nil {
		t.Error("a returned buffer still counts")
	}
}

func TestSmallLoansDoNotOvertakeALargeOne(t *testing.T) {
	a := New(make([]byte, MaxBuffer), 0)
	var woken bool
	small, large := a.Open(Owner{1, 1}, MaxBuffer, func() {}), a.Open(Owner{2, 2}, MaxBuffer, func() { woken = true })
	page := small.Get(1)
	if large.Get(MaxBuffer) != nil || small.Get(1) != nil || woken {
		t.Fatal("somebody was served out of turn")
	}
	small.Put(page)
	if !woken || large.Get(MaxBuffer) == nil {
		t.Error("the large loan was not granted")
	}
}

func TestADiskHoldsHalf(t *testing.T) {
	a, woken := New(make([]byte, 4*MaxBuffer), 0), false
	first, second := a.Open(Owner{1, 1}, 4*MaxBuffer, func() {}), a.Open(Owner{1, 1}, 4*MaxBuffer, func() { woken = true })
	other := a.Open(Owner{2, 2}, 4*MaxBuffer, func() {})
	held := [][]byte{first.Get(MaxBuffer), first.Get(MaxBuffer)}
	if second.Get(1) != nil || first.Get(1) != nil {
		t.Fatal("a disk got more than half")
	}
	first.StopWaiting()
	other.Put(other.Get(MaxBuffer))
	first.Put(held[0])
	if !woken {
		t.Fatal("the one that waits was not woken")
	}
	second.Put(second.Get(1))
	first.Put(held[1])
	for _, account := range []*Account{first, second, other} {
		account.Close()
	}
	if a.Lent() != 0 || a.Short() || len(a.disks)+len(a.domains) != 0 {
		t.Errorf("at the end %d bytes are lent, with %d disks", a.Lent(), len(a.disks))
	}
}

// hoard borrows all that an account can get, and leaves it waiting.
func hoard(a *Arena, owner Owner) (bytes int) {
	account := a.Open(owner, len(a.Memory()), func() {})
	for account.Get(MaxBuffer) != nil {
		bytes += MaxBuffer
	}
	return bytes
}

func TestStalledDomainsLeaveTheReserveToOthers(t *testing.T) {
	const common, reserve = 16, 8
	a := New(make([]byte, (common+reserve)*MaxBuffer), reserve*MaxBuffer)
	var held int
	for disk := range uint64(100) {
		held += hoard(a, Owner{100 + disk, 0})
	}
	if want := (common/4*3 + 1) * MaxBuffer; held != want {
		t.Errorf("a hundred disks of one domain hold %d bytes, want %d", held, want)
	}
	for domain := range uint64(reserve - 2) {
		hoard(a, Owner{1 + domain, 1 + domain})
	}
	woken := false
	healthy := a.Open(Owner{99, 99}, 8*MaxBuffer, func() { woken = true })
	for range 3 {
		buffer := healthy.Get(MaxBuffer)
		if buffer == nil || healthy.Get(MaxBuffer) != nil {
			t.Fatal("a healthy domain must get one largest buffer at a time")
		}
		woken = false
		healthy.Put(buffer)
		if !woken {
			t.Fatal("its own buffer did not go to its next command")
		}
	}
}

func TestForfeitedBufferIsNeverLentAgain(t *testing.T) {
	a := New(make([]byte, 2*MaxBuffer), 0)
	account := a.Open(Owner{}, MaxBuffer, func() {})
	lost := account.Get(MaxBuffer)
	account.Forfeit(lost)
	if next := account.Get(MaxBuffer); next == nil || &next[0] == &lost[0] || a.Open(Owner{1, 1}, MaxBuffer, func() {}).Get(1) != nil {
		t.Error("the disk must get its share back, and nobody the buffer")
	}
}

func TestRetiredArenaLastsUntilItsLastAccount(t *testing.T) {
	memory, err := Map(MaxBuffer, AnyNode)
	if err != nil {
		t.Fatal(err)
	}
	a := New(memory, 0)
	account := a.Open(Owner{}, MaxBuffer, nil)
	buffer := account.Get(1)
	if err := a.Retire(); err != nil {
		t.Fatal(err)
	}
	buffer[0]++ // This would fault.
	account.Put(buffer)
	account.Close()
	if Unmap(memory) == nil {
		t.Error("the memory was still mapped")
	}
}

func TestMapOnANode(t *testing.T) {
	for _, node := range []int{AnyNode, 0, 200} {
		memory, err := Map(MaxBuffer, node)
		if err != nil {
			t.Fatal(err)
		}
		memory[MaxBuffer-1]++
		if offset, within := Offset(memory, memory[9:]); offset != 9 || !within {
			t.Errorf("got the offset %d, %v", offset, within)
		}
		if _, within := Offset(memory[1:], memory[:2]); within {
			t.Error("a part that starts too early counts as within")
		}
		if err := Unmap(memory); err != nil {
			t.Error(err)
		}
	}
}
