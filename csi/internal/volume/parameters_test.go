package volume

import (
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target/api"
)

func TestPathsFollowTheStorageClass(t *testing.T) {
	export := api.Export{Target: "iqn.x", LUN: 7, URLs: []string{"iser://a:3260/iqn.x/7", "iser+tcp://a:3260/iqn.x/7", "iser://b:3260/iqn.x/7"}}
	for want, given := range map[string]map[string]string{
		"iser://a:3260/iqn.x/7 iser://b:3260/iqn.x/7":            nil,
		"iser+tcp://a:3260/iqn.x/7":                              {"transport": " ISER+TCP", "csi.storage.k8s.io/fstype": "xfs"},
		"iscsi://c:3260/iqn.x/7 iscsi://[2001:db8::1]:1/iqn.x/7": {"transport": "iscsi", "portals": "c, [2001:db8::1]:1,\n"},
		"iser://c:3260/iqn.x/7 iscsi://d:3260/iqn.x/7":           {"portals": "c iscsi://d"},
	} {
		p, err := ParseParameters(given)
		if err != nil {
			t.Fatal(err)
		}
		if urls, err := p.URLs(export); err != nil || strings.Join(urls, " ") != want {
			t.Errorf("%v: got %q and %v, want %s", given, urls, err, want)
		}
	}
	if _, err := (Parameters{Transport: initiator.TCP}).URLs(export); status.Code(err) != codes.FailedPrecondition {
		t.Errorf("a transport that the target lacks gives %v", err)
	}
}

func TestBadParametersAreNamed(t *testing.T) {
	for _, pair := range []string{
		"Pool=a", "iops=-1", "iops=many", "bandwidth=10MB", "blockSize=", "transport=nvme", "failAfter=0", "failAfter=30",
		"portals=a/iqn.x/0", "portals=http://a", "portals=me%hunter2@a",
	} {
		key, value, _ := strings.Cut(pair, "=")
		_, err := ParseParameters(map[string]string{key: value})
		if status.Code(err) != codes.InvalidArgument || !strings.Contains(err.Error(), key) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v", pair, err)
		}
	}
}

func TestNeverSurvivesAPublishContext(t *testing.T) {
	class, err := ParseParameters(map[string]string{"failAfter": "Never"})
	if err != nil {
		t.Fatal(err)
	}
	p, err := ParsePublication(Publication{Host: "h", URLs: []string{"u"}, CHAPUser: "c", FailAfter: class.FailAfter}.Context())
	if err != nil || p.FailAfter != initiator.Forever {
		t.Errorf("got %v and %v", p, err)
	}
}
