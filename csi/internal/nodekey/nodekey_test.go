package nodekey

import (
	"strings"
	"testing"
)

func load(t *testing.T, dir, name string) Key {
	t.Helper()
	key, err := Load(dir, name)
	if err != nil {
		t.Fatal(err)
	}
	return key
}

func TestOnlyTheNodeDerivesItsSecrets(t *testing.T) {
	dir := t.TempDir()
	id, err := ParseID(load(t, dir, "node").String())
	if err != nil {
		t.Fatal(err)
	}
	host, err := id.NewHost()
	if err != nil {
		t.Fatal(err)
	}
	chap, mutual, err := load(t, dir, "node").Credentials(host.CHAP.User)
	if err != nil || chap != host.CHAP || mutual != host.MutualCHAP || chap.Secret == mutual.Secret {
		t.Errorf("after a restart the node derives %v and %v (%v), and the target has %v", chap, mutual, err, host)
	}
	namesake := load(t, t.TempDir(), "node")
	if chap, _, _ := namesake.Credentials(host.CHAP.User); chap == host.CHAP || namesake.Host() == host.Name {
		t.Error("a node with the same name and another key passes for the first")
	}
}

func TestHostsShareANameOnlyIfTheirNodesDo(t *testing.T) {
	long := strings.Repeat("n", 250)
	names := []string{"a", "a-b", "a-0123456789abcdef", long + "1", long + "2"}
	for _, one := range names {
		for _, other := range names {
			host := load(t, t.TempDir(), other).Host()
			if got := load(t, t.TempDir(), one).SharesNameWith(host); got != (one == other) || len(host) > 100 {
				t.Errorf("the node %s and the host %s: got %t", one, host, got)
			}
		}
	}
}

// A node that derived anything else from a stored key would lose its volumes in an upgrade.
func TestVersion1KeyGivesTheSameSecrets(t *testing.T) {
	key := load(t, "testdata/v1", "node")
	chap, mutual, err := key.Credentials("CQAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA")
	got := strings.Join([]string{key.String(), key.InitiatorName(), chap.Secret, mutual.Secret}, "\n")
	const want = `node/F0w-ispjjWhat3_UVhbKBUOe594e_RncoK31zQFiN14
iqn.2026-01.io.github.goiser:k8s-node-b6a5711849d72ba2
6475df3f271e016da5c9dee4028f3162e62e059b481b0687
3bc86767ba1e43f62a38b9ef4d3aedcf4344afbd2e8dbd12`
	if err != nil || got != want {
		t.Errorf("got %v and\n%s", err, got)
	}
}
