package target

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/goiser/goiser/internal/iscsi"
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
			return at(fmt.Errorf("the rule shows no LUN %d to make read-only; give the number that the initiator sees", number), "ReadOnlyLUNs")
		}
	}
	return nil
}

func (r Rule) checkCredentials() error {
	if err := iscsi.CheckCredentials(r.CHAP, r.MutualCHAP); err != nil {
		return at(err, "CHAP")
	}
	previous, previousMutual := r.previousCredentials()
	none := Credentials{}
	switch {
	case previous == none && r.PreviousMutualCHAP == none:
		return nil
	case r.CHAP == none:
		return at(errors.New("a previous secret needs a current one; give both"), "PreviousCHAP")
	case cmp.Or(previous, r.CHAP) == r.CHAP && previousMutual != r.MutualCHAP:
		return at(errors.New("the target picks its own secret by the one that the initiator proves; change the initiator's secret too, and give its previous one"), "PreviousMutualCHAP")
	}
	return at(cmp.Or(
		iscsi.CheckCredentials(previous, previousMutual),
		// No secret may serve both directions, even under different logins.
		iscsi.CheckCredentials(previous, r.MutualCHAP), iscsi.CheckCredentials(r.CHAP, previousMutual),
	), "PreviousCHAP")
}
