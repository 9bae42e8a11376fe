package reactor

import (
	"fmt"
	"path/filepath"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"
)

// AnyNode is for a member that has no NUMA node to prefer.
const AnyNode = -1

// seat is where one reactor may run.
type seat struct {
	cpus []int // Empty if its thread is not pinned.
	node int
}

func (s *seat) suits(node int) bool { return node == AnyNode || s.node == AnyNode || s.node == node }

// take pins the calling goroutine's thread. That stays locked, and so ends with the goroutine.
func (s *seat) take() error {
	if len(s.cpus) == 0 {
		return nil
	}
	var set unix.CPUSet
	for _, cpu := range s.cpus {
		set.Set(cpu)
	}
	runtime.LockOSThread()
	return unix.SchedSetaffinity(0, &set)
}

// seatsFor returns a seat on each of the CPUs, or one for each usable core if there are none.
func seatsFor(cpus []int) (seats []*seat) {
	if len(cpus) == 0 {
		return seatsByNode(allowedCPUs(), usableCores(), nodeOf)
	}
	for _, cpu := range slices.Compact(slices.Sorted(slices.Values(cpus))) {
		seats = append(seats, &seat{cpus: []int{cpu}, node: nodeOf(cpu)})
	}
	return seats
}

// seatsByNode deals seats out to the NUMA nodes in turn, and keeps each to its node's CPUs. Where there
// is one node it pins nothing, since a locked thread is slower to wake.
func seatsByNode(cpus []int, count int, nodeOf func(cpu int) int) (seats []*seat) {
	var nodes []seat
	for _, cpu := range cpus {
		node := nodeOf(cpu)
		i := slices.IndexFunc(nodes, func(s seat) bool { return s.node == node })
		if i < 0 {
			i, nodes = len(nodes), append(nodes, seat{node: node})
		}
		nodes[i].cpus = append(nodes[i].cpus, cpu)
	}
	if len(nodes) < 2 {
		nodes = []seat{{node: AnyNode}}
	}
	for rank := range count {
		for _, s := range nodes {
			if len(seats) < count && (rank < len(s.cpus) || len(nodes) == 1) {
				seats = append(seats, &s)
			}
		}
	}
	return seats
}

// allowedCPUs returns none if the kernel does not say.
func allowedCPUs() (cpus []int) {
	var set unix.CPUSet
	_ = unix.SchedGetaffinity(unix.Getpid(), &set)
	for cpu := 0; len(cpus) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}

func nodeOf(cpu int) int {
	node := AnyNode
	links, _ := filepath.Glob(fmt.Sprintf("/sys/devices/system/cpu/cpu%d/node*", cpu)) // The pattern is well formed.
	for _, link := range links {
		_, _ = fmt.Sscanf(filepath.Base(link), "node%d", &node) // Any other name leaves it unknown.
	}
	return node
}
