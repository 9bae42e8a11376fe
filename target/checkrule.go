package target

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
)

// checkReadOnly refuses a LUN that the rule does not show, since the one that was meant would be writable.
func (r Rule) checkReadOnly(t Target) error {
	if len(r.ReadOnlyLUNs) == 0 {
		return nil
	}
	shown := r.LUNs
	if shown == nil {
		shown = map[uint16]uint16{}
		for _, d := range t.Disks {
			shown[d.LUN] = d.LUN
		}
	}
	for _, number := range r.ReadOnlyLUNs {
		if _, found := shown[number]; !found {
			return inField(fmt.Errorf("the rule shows no LUN %d to make read-only; give the number that the initiator sees", number), "ReadOnlyLUNs")
		}
	}
	return nil
}

func (r Rule) checkCredentials() error {
	if err := iscsi.CheckCredentials(r.CHAP, r.MutualCHAP); err != nil {
		return inField(err, "CHAP")
	}
	previous, previousMutual := r.previousCredentials()
	none := Credentials{}
	switch {
	case previous == none && r.PreviousMutualCHAP == none:
		return nil
	case r.CHAP == none:
		return inField(errors.New("a previous secret needs a current one; give both"), "PreviousCHAP")
	case cmp.Or(previous, r.CHAP) == r.CHAP && previousMutual != r.MutualCHAP:
		return inField(errors.New("the target picks its own secret by the one that the initiator proves; change the initiator's secret too, and give its previous one"), "PreviousMutualCHAP")
	}
	return inField(cmp.Or(
		iscsi.CheckCredentials(previous, previousMutual),
		// No secret may serve both directions, even under different logins.
		iscsi.CheckCredentials(previous, r.MutualCHAP), iscsi.CheckCredentials(r.CHAP, previousMutual),
	), "PreviousCHAP")
}

func (t Target) checkAccess(exposed string) error {
	if len(t.Access) == 0 && exposed != "" && !t.onlyExports() {
		return inField(fmt.Errorf("%s would be open to anyone who can reach %s; say who is allowed, or require CHAP", t.Name, exposed), "Access")
	}
	luns := map[uint16]bool{}
	for _, d := range t.Disks {
		luns[d.LUN] = true
	}
	for i, rule := range t.Access {
		if err := rule.check(t, luns); err != nil {
			return inField(err, "Access", i)
		}
	}
	return nil
}

func (r Rule) check(t Target, luns map[uint16]bool) error {
	if err := iscsi.CheckName(r.Initiator); r.Initiator != "" && err != nil {
		return inField(err, "Initiator")
	}
	if r.Network != (netip.Prefix{}) && !r.Network.IsValid() {
		return inField(errors.New("a rule's network is not valid; use one like 192.0.2.0/24"), "Network")
	}
	for _, seen := range slices.Sorted(maps.Keys(r.LUNs)) {
		if seen > scsi.MaxLUN {
			return inField(fmt.Errorf("LUN %d is too high; use 0 to %d", seen, scsi.MaxLUN), "LUNs")
		}
		if !luns[r.LUNs[seen]] {
			return inField(fmt.Errorf("a rule maps LUN %d, which %s does not have; add the disk or change the map", r.LUNs[seen], t.Name), "LUNs")
		}
	}
	return cmp.Or(r.checkReadOnly(t), r.checkCredentials(), r.Limit.Check())
}
