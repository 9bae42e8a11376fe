package migrate

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/goiser/goiser/internal/config"
)

// maxRules bounds the product of one target's addresses, names and users.
const maxRules = 10000

// tgtImporter follows tgt-admin, which makes a running target out of targets.conf.
type tgtImporter struct {
	*importer
	driver  string
	secrets map[string]string // An account is global, and keeps the first secret given for it.
}

func (im *importer) readTGT(text string) error {
	top, err := im.parseTGT(text)
	if err != nil {
		return err
	}
	targets := top.blocks["target"]
	delete(top.blocks, "target")
	if len(targets) == 0 {
		return im.unknownFormat()
	}
	t := tgtImporter{im, cmp.Or(first(top.take("default-driver")), "iscsi"), make(map[string]string)}
	if users := t.accounts(top.take("incomingdiscoveryuser"), top.take("outgoingdiscoveryuser")); len(users) > 0 {
		im.result.Config.Discovery = users[0]
		if users[0].Secret == "" {
			return fmt.Errorf("%s: incomingdiscoveryuser lacks a user or a secret; give both", im.path)
		}
	}
	for _, option := range []string{"incominguser", "initiator-address", "initiator-name"} {
		if top.values[option] != nil {
			return fmt.Errorf("%s: %s is outside any <target>, where it protects nothing; move it into one, or remove it", im.path, option)
		}
	}
	t.noteRest("outside any target", top)

	tid := 0
	for _, name := range slices.Sorted(maps.Keys(targets)) {
		target := targets[name]
		tid++
		if fixed := first(target.take("controller_tid")); fixed != "" {
			if tid, err = strconv.Atoi(fixed); err != nil {
				return fmt.Errorf("%s: the controller_tid of %s is not a number; correct it", im.path, name)
			}
		}
		im.exports = append(im.exports, t.target(name, tid, target))
	}
	im.note("tgtd takes its portals from its command line; this file has its default, so correct listen if it had others")
	im.note("tgt's LUN 0, a controller, is gone; the disks keep their numbers")
	return nil
}

func first(values []string) string {
	if len(values) == 0 {
		return ""
	}
	return values[0]
}

func (t tgtImporter) noteRest(where string, s *section) {
	rest := slices.AppendSeq(slices.Collect(maps.Keys(s.values)), maps.Keys(s.blocks))
	slices.Sort(rest)
	if len(rest) > 0 {
		t.note("%s: not carried over: %s", where, strings.Join(rest, ", "))
	}
}

func (t tgtImporter) target(name string, tid int, target *section) export {
	e := export{name: name, portals: portals{netip.AddrPortFrom(netip.IPv4Unspecified(), 3260)}}
	e.rdma = strings.EqualFold(cmp.Or(first(target.take("driver")), t.driver), "iser")
	e.grants = t.access(name, target)
	e.disks = t.disks(name, tid, target)
	t.noteRest(name, target)
	return e
}

// access returns a rule for each combination of the target's addresses, initiator names and users. A list that the
// target lacks restricts nothing.
func (t tgtImporter) access(name string, target *section) (grants []grant) {
	users := t.accounts(target.take("incominguser"), target.take("outgoinguser"))
	addresses, initiators := target.take("initiator-address"), target.take("initiator-name")
	if slices.ContainsFunc(users, func(user config.Auth) bool { return user.Secret == "" }) {
		t.note("%s: an incominguser lacks a user or a secret, so nobody is admitted", name)
		return nil
	}
	if max(1, len(users))*max(1, len(addresses))*max(1, len(initiators)) > maxRules {
		t.note("%s: its addresses, names and users make over %d rules, so nobody is admitted", name, maxRules)
		return nil
	}
	if initiators != nil {
		t.note("%s: an initiator needs both a listed name and an allowed address, where tgt may have taken either", name)
	}
	networks := []string{""}
	if addresses != nil && !slices.Contains(addresses, "ALL") {
		networks = nil
		for _, list := range addresses {
			for address := range strings.FieldsSeq(list) {
				networks = append(networks, address)
				if strings.Contains(address, ":") {
					t.note("%s: allows IPv6 addresses; add a portal for them", name)
				}
			}
		}
	}
	if initiators == nil {
		initiators = []string{""}
	} else {
		initiators = slices.DeleteFunc(strings.Fields(strings.Join(initiators, " ")), isWildcard)
	}
	if users == nil {
		users = []config.Auth{{}}
	}
	for _, initiator := range initiators {
		for _, network := range networks {
			for _, user := range users {
				rule := config.Rule{Initiator: initiator, Network: network, Auth: user}
				if initiator+network == "" {
					rule.Initiator = config.Anyone
				}
				grants = append(grants, grant{Rule: rule})
			}
		}
	}
	return grants
}

// accounts pairs each incoming user with the first outgoing one.
func (t tgtImporter) accounts(incoming, outgoing []string) (auths []config.Auth) {
	for _, line := range incoming {
		var auth config.Auth
		auth.User, auth.Secret = t.account(line)
		auths = append(auths, auth)
	}
	user, secret := t.account(first(outgoing))
	for i := range auths {
		auths[i].MutualUser, auths[i].MutualSecret = user, secret
	}
	if auths == nil && outgoing != nil {
		t.note("an outgoing user without an incoming one is not carried over")
	}
	return auths
}

func (t tgtImporter) account(line string) (user, secret string) {
	words := strings.Fields(line)
	if len(words) < 2 {
		return "", ""
	}
	// tgt-admin passes them through a shell, which removes quotes.
	user, secret = strings.Trim(words[0], `"'`), strings.Trim(words[1], `"'`)
	if known, ok := t.secrets[user]; ok && known != secret {
		t.note("the CHAP user %q has two secrets, and keeps the first, as in tgt", user)
		return user, known
	}
	t.secrets[user] = secret
	return user, secret
}
