package arena

import "github.com/goiser/goiser/internal/fifo"

// group bounds what several accounts hold together. The arena's lock guards it.
type group struct {
	name     string
	accounts int
	room     int // In bytes.
	waiting  fifo.Queue[*Account]
}

// OpenIn is Open for an account of a named group. A group holds at most half of the arena, so if
// its buffers stop coming back, the others go on.
func (a *Arena) OpenIn(name string, quota int, wake func()) *Account {
	a.mu.Lock()
	defer a.mu.Unlock()
	g := a.groups[name]
	if g == nil {
		g = &group{name: name, room: max(len(a.memory)/2, MaxBuffer)}
		a.groups[name] = g
	}
	g.accounts++
	return &Account{arena: a, group: g, quota: quota, wake: wake}
}

func (a *Arena) leave(g *group) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if g.accounts--; g.accounts == 0 {
		delete(a.groups, g.name)
	}
}
