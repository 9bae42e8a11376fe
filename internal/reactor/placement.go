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

// placement is where one reactor may run.
type placement struct {
	cpus []int // Empty if its thread is not pinned.
	node int
}

func (s *placement) suits(node int) bool {
	return node == AnyNode || s.node == AnyNode || s.node == node
}

// pinThread pins the calling goroutine's thread to the CPUs. The thread stays locked, so it ends with the goroutine and
// no other goroutine inherits its affinity.
func (s *placement) pinThread() error {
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

// placementsFor returns a placement on each of the CPUs, or one for each usable core if there are none.
func placementsFor(cpus []int) (placements []*placement) {
	if len(cpus) == 0 {
		return placementsByNode(allowedCPUs(), usableCores(), nodeOf)
	}
	for _, cpu := range slices.Compact(slices.Sorted(slices.Values(cpus))) {
		placements = append(placements, &placement{cpus: []int{cpu}, node: nodeOf(cpu)})
	}
	return placements
}

// placementsByNode assigns placements to the NUMA nodes in turn, and restricts each to its node's CPUs. With only one node
// it pins nothing, because a locked thread is slower to wake.
func placementsByNode(cpus []int, count int, nodeOf func(cpu int) int) (placements []*placement) {
	var nodes []placement
	for _, cpu := range cpus {
		node := nodeOf(cpu)
		i := slices.IndexFunc(nodes, func(s placement) bool { return s.node == node })
		if i < 0 {
			i, nodes = len(nodes), append(nodes, placement{node: node})
		}
		nodes[i].cpus = append(nodes[i].cpus, cpu)
	}
	if len(nodes) < 2 {
		nodes = []placement{{node: AnyNode}}
	}
	for rank := range count {
		for _, s := range nodes {
			if len(placements) < count && (rank < len(s.cpus) || len(nodes) == 1) {
				placements = append(placements, &s)
			}
		}
	}
	return placements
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
