package migrate

import (
	"net/netip"
	"slices"
)

// portals are addresses to listen on. An unspecified address stands for all of its family.
type portals []netip.AddrPort

func covers(wide, narrow netip.AddrPort) bool {
	return wide == narrow || wide.Port() == narrow.Port() && wide.Addr().IsUnspecified() && wide.Addr().Is4() == narrow.Addr().Is4()
}

// shared returns the addresses at which both sets listen.
func (p portals) shared(other portals) (both portals) {
	for _, portal := range slices.Concat(p, other) {
		covered := func(wide netip.AddrPort) bool { return covers(wide, portal) }
		if slices.ContainsFunc(p, covered) && slices.ContainsFunc(other, covered) && !slices.ContainsFunc(both, covered) {
			both = append(slices.DeleteFunc(both, func(narrow netip.AddrPort) bool { return covers(portal, narrow) }), portal)
		}
	}
	return both
}
