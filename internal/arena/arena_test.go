package arena

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
)

// Each borrower waits only while it holds nothing, as a connection does, so all must finish.
func TestBorrowersNeverShareOrStarve(t *testing.T) {
	a := New(make([]byte, 2*MaxBuffer))
	inUse := make([]atomic.Bool, len(a.pages))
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
			account := a.Open(MaxBuffer, func() {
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
	whole := a.Open(2*MaxBuffer, nil)
	if a.Lent() != 0 || whole.Get(MaxBuffer) == nil || whole.Get(MaxBuffer) == nil {
		t.Error("the arena is not whole again")
	}
}

func TestQuota(t *testing.T) {
	account := New(make([]byte, 2*MaxBuffer)).Open(MaxBuffer, nil)
	buffer := account.Get(MaxBuffer/2 + 1)
	if len(buffer) != MaxBuffer/2+1 || account.Get(1) != nil {
		t.Fatal("a loan must count at its rounded size")
	}
	if account.Put(buffer[:0]); account.Get(1) == nil {
		t.Error("a returned buffer still counts")
	}
}

func TestSmallLoansDoNotOvertakeALargeOne(t *testing.T) {
	a := New(make([]byte, MaxBuffer))
	var woken bool
	small, large := a.Open(MaxBuffer, func() {}), a.Open(MaxBuffer, func() { woken = true })
	page := small.Get(1)
	if large.Get(MaxBuffer) != nil || small.Get(1) != nil || woken {
		t.Fatal("somebody was served out of turn")
	}
	if small.Put(page); !woken || large.Get(MaxBuffer) == nil {
		t.Error("the large loan was not granted")
	}
}

func TestAGroupHoldsHalf(t *testing.T) {
	a, woken := New(make([]byte, 4*MaxBuffer)), false
	first, second := a.OpenIn("stalled", 4*MaxBuffer, func() {}), a.OpenIn("stalled", 4*MaxBuffer, func() { woken = true })
	other := a.OpenIn("other", 4*MaxBuffer, func() {})
	held := [][]byte{first.Get(MaxBuffer), first.Get(MaxBuffer)}
	if second.Get(1) != nil || first.Get(1) != nil {
		t.Fatal("a group got more than half")
	}
	first.StopWaiting()
	other.Put(other.Get(MaxBuffer))
	if first.Put(held[0]); !woken {
		t.Fatal("the one that waits was not woken")
	}
	second.Put(second.Get(1))
	first.Put(held[1])
	for _, account := range []*Account{first, second, other} {
		account.Close()
	}
	if a.Lent() != 0 || a.Short() || len(a.groups) != 0 {
		t.Errorf("at the end %d bytes are lent, with %d groups", a.Lent(), len(a.groups))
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
