package config

import (
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/goiser/goiser/target/backend/rbd"
)

const managed = `version = 1

[[portal]]
listen = "192.0.2.1"

[[pool]]
path = "disks/"
direct = true

[[pool]]
name = "shared"
path = "rbd:disks/site"
ceph_user = "gateway"

[[target]]
name = "iqn.2026-01.com.example:one"

[api]
listen = "192.0.2.1:9288"
certificate = "api.crt"
key = "api.key"

[[api.token]]
name = "admin"
secret_file = "secret"

[[api.token]]
name = "viewer"
secret = "open-barley-5678"
read_only = true
`

func TestPoolsAndTheAPI(t *testing.T) {
	dir, load := loader(t)
	plan, err := load(managed)
	must(t, err)
	pools := []Pool{
		{Name: DefaultPool, Kind: File, Path: dir + "/disks", Direct: true},
		{Name: "shared", Kind: RBD, Path: "disks/site", Ceph: rbd.Options{User: "gateway"}},
	}
	api := API{
		Listen: "192.0.2.1:9288", CertificateFile: dir + "/api.crt", KeyFile: dir + "/api.key",
		Tokens: []Token{{Name: "admin", Secret: secret}, {Name: "viewer", Secret: "open-barley-5678", ReadOnly: true}},
	}
	if !reflect.DeepEqual(plan.Pools, pools) || !reflect.DeepEqual(plan.API, api) || !plan.Server.Targets[0].Exports {
		t.Errorf("got %+v", plan)
	}
	if len(plan.Warnings) != 1 || !strings.Contains(plan.Warnings[0].Error(), ":20: api.certificate: cannot be used") {
		t.Errorf("the warnings are %v", plan.Warnings)
	}
}

func TestAFileWithoutPoolsHasNoExports(t *testing.T) {
	plan, err := (&Config{Targets: []Target{{Name: "iqn.2026-01.com.example:t"}}}).Plan("/", &source{}, os.Readlink)
	if err != nil || plan.Server.Targets[0].Exports {
		t.Errorf("got %+v, %v", plan, err)
	}
}

func TestMistakesInPoolsAndTheAPI(t *testing.T) {
	dir, load := loader(t)
	must(t, os.Symlink("disks", dir+"/link"))
	const one, two = `example:one"`, "\n[[target]]\nname = \"iqn.2026-01.com.example:two\""
	_, tokens, _ := strings.Cut(managed, "[[api.token]]")
	const disk = one + "\n[[target.allow]]\ninitiator = 'any'\n[[target.disk]]\nlun = 0\npath = "
	for _, c := range [][3]string{
		{`"shared"`, `"../x"`, `:11: pool.name: "../x" is not a name`},
		{`"shared"`, `"default"`, `:11: pool.name: there are two pools named "default"`},
		{`path = "disks/"`, ``, `:6: pool.path: "" is no place`},
		{`"disks/"`, `"memory:1G"`, `:7: pool.path: "memory:1G" is no place`},
		{`"rbd:disks/site"`, `"other"`, `:12: pool.path: the Ceph settings are for rbd:POOL`},
		{"\"rbd:disks/site\"\nceph_user = \"gateway\"", `"link"`, `:12: pool.path: the pools "default" and "shared" are both in`},
		{`disks/site`, `disks/site/image`, `:12: pool.path: "rbd:disks/site/image" is not a Ceph pool`},
		{`"disks/"`, `"rbd:disks"`, `:8: pool.direct: is for folders`},
		{one, one + "\nexports = false", `:6: pool: no target takes its disks`},
		{one, one + two, `:6: pool: no target takes its disks`},
		{one, one + "\nexports = true" + two + "\nexports = true", `:20: target.exports: two targets are marked`},
		{"[[target]]\nname = \"iqn.2026-01.com." + one, ``, `:6: pool: its disks need a target`},
		{one, disk + "'link/vm.disk'", `:21: target.disk.path: "` + dir + `/disks/vm.disk" has a name that the pool "default" keeps`},
		{one, disk + "'rbd:disks/site/vm.disk@old'", `has a name that the pool "shared" keeps`},
		{`listen = "192.0.2.1:9288"`, ``, `:18: api.listen: is missing`},
		{`:9288`, ``, `:19: api.listen: "192.0.2.1" is not HOST:PORT`},
		{`certificate = "api.crt"`, ``, `:18: api.certificate: is missing`},
		{`key = "api.key"`, ``, `:18: api.key: is missing`},
		{"[[api.token]]" + tokens, ``, `:18: api: would be open to anyone`},
		{`name = "admin"`, ``, `:23: api.token.name: is missing`},
		{`"viewer"`, `"admin"`, `:28: api.token.name: there are two tokens named`},
		{`secret_file = "secret"`, ``, `:23: api.token.secret_file: is missing`},
		{`open-barley-5678`, secret, `:27: api.token: the tokens "admin" and "viewer" have the same secret`},
		{`open-barley-5678`, `open-barley`, `:29: api.token.secret: a token needs 16 to 1024`},
		{`open-barley-5678`, `open-barley 5678`, `:29: api.token.secret: a token needs`},
	} {
		_, err := load(strings.Replace(managed, c[0], c[1], 1))
		if err == nil || !strings.Contains(err.Error(), c[2]) || strings.Contains(err.Error(), "open-") {
			t.Errorf("with %q for %.40q: got %v, want %q", c[1], c[0], err, c[2])
		}
	}
}
