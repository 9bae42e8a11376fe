package config

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target"
)

func (p *planner) rule(key Key, rule Rule) target.Rule {
	planned := target.Rule{Initiator: iscsi.FoldName(strings.TrimSpace(rule.Initiator)), ReadOnly: rule.ReadOnly}
	planned.CHAP, planned.MutualCHAP = p.auth(key, rule.Auth)
	planned.Limit = p.limit(key, rule.Limit)
	planned.PreviousCHAP = p.previousCredentials(key, "", rule.User, rule.PreviousSecret, rule.PreviousSecretFile)
	planned.PreviousMutualCHAP = p.previousCredentials(key, "mutual_", rule.MutualUser, rule.PreviousMutualSecret, rule.PreviousMutualSecretFile)
	switch name := planned.Initiator; {
	case name == Anyone:
		planned.Initiator = ""
	case name == "" && rule.Network == "" && planned.CHAP.User == "":
		p.fail(key, "names nobody; give initiator, network or user, or initiator = %q to admit everyone", Anyone)
	case strings.ContainsAny(name, "*,"):
		p.fail(key.with("initiator"), "%q is not one name; write a rule for each initiator, or %q", name, Anyone)
	case iscsi.CheckName(name) == nil && !iscsi.IsStandardName(name):
		p.warn(key.with("initiator"), "%q is not a standard name; check that an initiator has it", name)
	}
	if rule.Network != "" {
		var err error
		if planned.Network, err = ParseNetwork(rule.Network); err != nil {
			p.fail(key.with("network"), "%w", err)
		}
	}
	if rule.LUNs != nil {
		planned.LUNs = p.lunMap(key.with("luns"), rule.LUNs)
	}
	for _, entry := range rule.ReadOnlyLUNs {
		lun, err := parseLUN(entry)
		if err != nil {
			p.fail(key.with("read_only_luns"), "%w", err)
		}
		planned.ReadOnlyLUNs = append(planned.ReadOnlyLUNs, lun)
	}
	return planned
}

// ParseNetwork reads an address, alone or with a prefix length or an IPv4 mask.
func ParseNetwork(text string) (netip.Prefix, error) {
	host, length, masked := strings.Cut(text, "/")
	length = strings.TrimSpace(length)
	addr, _ := netip.ParseAddr(strings.Trim(host, " \t[]"))
	if mask := net.ParseIP(length).To4(); mask != nil && addr.Is4() {
		if ones, bits := net.IPMask(mask).Size(); bits != 0 {
			length = fmt.Sprint(ones)
		}
	} else if !masked {
		addr = addr.Unmap()
		length = fmt.Sprint(addr.BitLen())
	}
	network, err := netip.ParsePrefix(addr.String() + "/" + length)
	if err != nil {
		return network, fmt.Errorf("%q is not a network; write one like 192.0.2.0/24, 192.0.2.7 or 2001:db8::/64", text)
	}
	return network.Masked(), nil
}

func (p *planner) lunMap(key Key, entries []string) map[uint16]uint16 {
	luns := make(map[uint16]uint16)
	for _, entry := range entries {
		shown, actual, renumbered := strings.Cut(entry, "=")
		if !renumbered {
			actual = shown
		}
		from, err := parseLUN(shown)
		if _, twice := luns[from]; twice && err == nil {
			err = fmt.Errorf("has LUN %d twice; remove one", from)
		}
		if err == nil {
			luns[from], err = parseLUN(actual)
		}
		if err != nil {
			p.fail(key, "%w", err)
		}
	}
	return luns
}

func (p *planner) auth(key Key, auth Auth) (initiator, mutual target.Credentials) {
	return p.credentials(key, "", auth.User, auth.Secret, auth.SecretFile),
		p.credentials(key, "mutual_", auth.MutualUser, auth.MutualSecret, auth.MutualSecretFile)
}

func (p *planner) previousCredentials(key Key, prefix, user, secret, file string) target.Credentials {
	switch {
	case secret+file == "":
		return target.Credentials{}
	case user == "":
		p.fail(key.with(prefix+"user"), "is missing; a previous secret needs a user and a current secret")
	}
	return p.credentials(key, "previous_"+prefix, user, secret, file)
}

func (p *planner) credentials(key Key, prefix, user, secret, file string) target.Credentials {
	fileKey := key.with(prefix + "secret_file")
	switch {
	case secret != "" && file != "":
		p.fail(fileKey, "is given beside %ssecret; remove one", prefix)
	case user == "" && secret+file != "":
		p.fail(key.with(prefix+"user"), "is missing; a secret needs a user")
	case user != "" && secret+file == "":
		p.fail(fileKey, "is missing; a user needs a secret")
	case file != "":
		secret = p.readSecret(fileKey, file)
	}
	return target.Credentials{User: strings.TrimSpace(user), Secret: secret}
}

func (p *planner) readSecret(key Key, file string) string {
	file = p.path(key, file)
	secret, err := cli.ReadSecret(file)
	if err != nil {
		p.fail(key, "%w", err)
	}
	p.warnIfPublic(key, file)
	return secret
}

func (p *planner) warnIfPublic(key Key, file string) {
	if info, err := os.Stat(file); err == nil && info.Mode()&0o004 != 0 {
		p.warn(key, "every user can read %s; chmod it to 600", file)
	}
}
