package migrate

import (
	"slices"
	"strings"

	"github.com/goiser/goiser/internal/config"
)

// lioAccess returns a portal group's rules, and a map that says of each LUN that some initiator can reach whether
// any may write to it.
func (im *importer) lioAccess(name string, group lioGroup) ([]grant, map[int]bool) {
	method, set := group.Parameters["AuthMethod"]
	groupNeedsCHAP := onByDefault(group.Attributes.Authentication) || set && !strings.Contains(method, "None")
	demoMode := group.Attributes.DemoMode != 0

	acls := slices.DeleteFunc(slices.Clone(group.ACLs), func(acl lioACL) bool {
		if isWildcard(acl.Initiator) {
			im.note("%s: the ACL for %q is left out, as that is no initiator's name", name, acl.Initiator)
		}
		return isWildcard(acl.Initiator)
	})
	if demoMode { // Demo mode acts as an ACL for every initiator that has none of its own.
		everyone := lioACL{Initiator: config.Anyone, lioAuth: group.lioAuth}
		for _, lun := range group.LUNs {
			everyone.LUNs = append(everyone.LUNs, lioMapping{lun.Index, lun.Index, onByDefault(group.Attributes.DemoReadOnly)})
		}
		acls = append(acls, everyone)
	}

	writable := make(map[int]bool)
	var admitted []lioACL
	for _, acl := range acls {
		switch needsCHAP := groupNeedsCHAP || acl.Attributes.Authentication > 0; {
		case needsCHAP && acl.User == "":
			im.note("%s: %q gets no access, as it needs CHAP and has no credentials", name, acl.Initiator)
			acl.LUNs, acl.lioAuth = nil, lioAuth{}
		case !needsCHAP && acl.User != "":
			im.note("%s: %q must now use its CHAP credentials, which were optional", name, acl.Initiator)
		}
		for _, mapping := range acl.LUNs {
			writable[mapping.LUN] = writable[mapping.LUN] || !mapping.ReadOnly
		}
		// In demo mode an ACL without LUNs still matters: it keeps its initiator from the rest.
		if len(acl.LUNs) > 0 || demoMode && acl.Initiator != config.Anyone {
			admitted = append(admitted, acl)
		} else {
			im.note("%s: the ACL for %q is left out, as it opens no LUN", name, acl.Initiator)
		}
	}

	var grants []grant
	for _, acl := range admitted {
		g := grant{Rule: config.Rule{Initiator: acl.Initiator, Auth: acl.ours()}, luns: make(map[int]int), readOnly: make(map[int]bool)}
		for _, mapping := range acl.LUNs {
			g.luns[mapping.Seen], g.readOnly[mapping.Seen] = mapping.LUN, mapping.ReadOnly
		}
		if acl.Initiator == config.Anyone && len(g.luns) == len(group.LUNs) {
			g.luns = nil
		}
		grants = append(grants, g)
		if demoMode && acl.User != "" && group.User != "" && acl.User != group.User {
			// Without this rule, the initiator could bypass its own by logging in with the credentials of the
			// final rule for anyone.
			grants = append(grants, grant{Rule: config.Rule{Initiator: acl.Initiator, Auth: group.ours()}, luns: map[int]int{}})
		}
	}
	return grants, writable
}

// onByDefault reads an attribute that counts as set if the file lacks it.
func onByDefault(attribute *int) bool { return attribute == nil || *attribute != 0 }
