package target

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

const testTarget = "iqn.2026-01.test.lab:goiser"

func TestCheckNamesThePartAtFault(t *testing.T) {
	portal := func(p Portal) Config { return Config{Portals: []Portal{p}} }
	disks := func(d ...Disk) Config { return Config{Targets: []Target{{Name: testTarget, Disks: d}}} }
	rule := func(r Rule) Config { return Config{Targets: []Target{{Name: testTarget, Access: []Rule{{}, r}}}} }
	exposed := func(address string) Config {
		return Config{Portals: []Portal{{Address: "[::1]"}, {Address: address}}, Targets: []Target{{Name: testTarget}}}
	}
	alice := Credentials{User: "alice", Secret: "hunter2hunter2"}
	for _, c := range []struct {
		config     Config
		path, says string
	}{
		{portal(Portal{Address: "host:99999"}), "Portals 0 Address", "HOST:PORT"},
		{portal(Portal{Address: "iscsi://host"}), "Portals 0 Address", "HOST:PORT"},
		{Config{Portals: []Portal{{Address: "::1"}, {Address: "[::1]:3260"}}}, "Portals 1 Address", "twice"},
		{portal(Portal{Transports: []Transport{TCP, "nvme"}}), "Portals 0 Transports 1", "iser+tcp"},
		{portal(Portal{Address: "localhost", Transports: []Transport{ISER}}), "Portals 0 Transports", "loopback"},
		{portal(Portal{Advertise: "0.0.0.0:3260"}), "Portals 0 Advertise", "no initiator"},
		{exposed(":3260"), "Targets 0 Access", "open to anyone"},
		{exposed("storage.example.com"), "Targets 0 Access", "open to anyone"},
		{Config{CPUs: []int{0, -1}}, "CPUs 1", "CPU -1"},
		{Config{Polling: "fast"}, "Polling", "extended or legacy"},
		{Config{DiscoveryMutualCHAP: alice}, "DiscoveryCHAP", "both"},
		{Config{Targets: []Target{{Name: "a b"}}}, "Targets 0 Name", "space"},
		{Config{Targets: []Target{{Name: testTarget}, {Name: strings.ToUpper(testTarget)}}}, "Targets 1 Name", "two targets"},
		{Config{Targets: []Target{{Name: testTarget, Redirect: "a,b"}}}, "Targets 0 Redirect", "HOST:PORT"},
		{disks(Disk{LUN: 16384}), "Targets 0 Disks 0 LUN", "16383"},
		{disks(Disk{LUN: 1}, Disk{LUN: 1}), "Targets 0 Disks 1 LUN", "two disks"},
		{disks(Disk{BlockSize: 520}), "Targets 0 Disks 0 BlockSize", "4096"},
		{disks(Disk{NAA: []byte{1}}), "Targets 0 Disks 0 NAA", "hex digits"},
		{disks(Disk{Serial: "x"}, Disk{LUN: 1, Serial: "x"}), "Targets 0 Disks 1 Serial", "share"},
		{disks(Disk{Name: "a"}, Disk{LUN: 1, Name: "a", ReadOnly: true}), "Targets 0 Disks 1 Name", "different settings"},
		{rule(Rule{LUNs: map[uint16]uint16{0: 7}}), "Targets 0 Access 1 LUNs", "LUN 7"},
		{rule(Rule{Network: netip.PrefixFrom(netip.IPv6Loopback(), 129)}), "Targets 0 Access 1 Network", "not valid"},
		{rule(Rule{CHAP: alice, MutualCHAP: alice}), "Targets 0 Access 1 CHAP", "same secret"},
	} {
		fault, ok := errors.AsType[*ConfigError](c.config.Check())
		if !ok || fmt.Sprint(fault.Path) != "["+c.path+"]" || !strings.Contains(fault.Error(), c.says) || strings.Contains(fault.Error(), alice.Secret) {
			t.Errorf("got %#v (%v), want a fault at %s that says %q", fault, fault, c.path, c.says)
		}
	}
	if err := disks(Disk{Name: "a", Serial: "x"}, Disk{LUN: 1, Name: "a", Serial: "x"}).Check(); err != nil {
		t.Errorf("one disk as two LUNs: %v", err)
	}
}

func TestFirstMatchingRuleDecides(t *testing.T) {
	alice, bob := Credentials{User: "alice", Secret: "a"}, Credentials{User: "bob", Secret: "b"}
	near, far := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("198.51.100.1")
	target := newServedTarget(Target{Access: []Rule{
		{Initiator: "IQN.A", Network: netip.MustParsePrefix("192.0.2.0/24")},
		{Initiator: "iqn.a", CHAP: alice},
		{Network: netip.MustParsePrefix("::ffff:198.51.100.0/120")},
		{CHAP: bob},
	}}, nil)
	for _, c := range []struct {
		who  peer
		rule int
	}{
		{peer{name: "iqn.a", address: near}, 0},
		{peer{name: "iqn.a", address: far}, -1},
		{peer{name: "iqn.a", address: far, proved: alice}, 1},
		{peer{name: "iqn.a", address: far, proved: bob}, 3},
		{peer{name: "iqn.b", address: far}, 2},
		{peer{name: "iqn.b", address: near, proved: alice}, -1},
	} {
		if got := target.admit(c.who); (got == nil) != (c.rule < 0) || got != nil && got != target.grants[c.rule] {
			t.Errorf("%+v got %+v, want rule %d", c.who, got, c.rule)
		}
	}
	open := newServedTarget(Target{}, nil)
	if open.admit(peer{loopback: true}) == nil || open.admit(peer{}) != nil {
		t.Error("a target without rules must admit on loopback, and only there")
	}
}
