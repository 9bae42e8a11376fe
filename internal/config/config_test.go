package config

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/goiser/goiser/target"
)

const clean = `version = 1
state_dir = "state"

[[portal]]
listen = "127.0.0.1:3260"
transports = [
  "iscsi",
  "iser+tcp",
]

[[target]]
name = "iqn.2026-01.com.example:one"

[[target.disk]]
lun = 0
path = "my dísks/a.img"
size = "10G"
read_only = true
naa = "3000000000000abc"

[[target.disk]]
lun = 1
path = "null:1M"

[[target.allow]]
initiator = "iqn.2026-01.com.example:host"
network = "192.0.2.0/24"
user = "host"
secret_file = "secret"
luns = [0, "7=1"]

[[target]]
name = "iqn.2026-01.com.example:two"

[[target.disk]]
lun = 5
path = "memory:1M"
`

const secret = "open-sesame-1234"

// loader returns a function that loads text from a folder that has the secret.
func loader(t *testing.T) (dir string, load func(text string) (*Plan, error)) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err)
	must(t, os.WriteFile(filepath.Join(dir, "secret"), []byte("\ufeff"+secret+"\r\n"), 0o600))
	return dir, func(text string) (*Plan, error) {
		path := filepath.Join(dir, "target.toml")
		must(t, os.WriteFile(path, []byte(text), 0o600))
		return Load(path, os.Readlink)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func edited(t *testing.T, from, to string) string {
	t.Helper()
	if !strings.Contains(clean, from) {
		t.Fatalf("the sample has no %q", from)
	}
	return strings.Replace(clean, from, to, 1)
}

func TestAFileMeansWhatItSays(t *testing.T) {
	dir, load := loader(t)
	plan, err := load(clean)
	must(t, err)
	rule, store := plan.Server.Targets[0].Access[0], plan.Stores[0]
	if rule.CHAP.Secret != secret || rule.Network.String() != "192.0.2.0/24" || !reflect.DeepEqual(rule.LUNs, map[uint16]uint16{0: 0, 7: 1}) {
		t.Errorf("the rule is %+v", rule)
	}
	if store.Name != dir+"/my dísks/a.img" || store.Size != 10<<30 || !store.ReadOnly || store.Create {
		t.Errorf("the store is %+v", store)
	}
	if plan.Server.StateDir != dir+"/state" || len(plan.Warnings) != 0 {
		t.Errorf("the state is in %q, with the warnings %v", plan.Server.StateDir, plan.Warnings)
	}
}

func TestOtherWaysToWriteItMeanTheSame(t *testing.T) {
	dir, load := loader(t)
	want, err := load(clean)
	must(t, err)
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	must(t, err)
	texts := []string{utf16, "\ufeff" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), strings.ReplaceAll(clean, "\n", "\r"), strings.TrimSpace(clean)}
	for _, edit := range [][2]string{
		{`"10G"`, `" 10 GiB "`}, {`"10G"`, `10737418240`}, {`"iscsi"`, `" iSCSI"`}, {`null:1M`, `NULL: 1 mib`},
		{`read_only = true`, `Read-Only = "Yes"`}, {`lun = 5`, `LUN = "5"`}, {`example:one`, `example:one `},
		{`"my dísks`, `"./my dísks`}, {`"my dísks`, `"` + dir + `//my dísks`}, {`3000000000000abc`, `naa.3000000000000ABC`},
		{`192.0.2.0/24`, `192.0.2.9 / 255.255.255.0`}, {`"7=1"`, `"7 = 1"`}, {`secret_file = "secret"`, `secret = "` + secret + `"`},
		{"[\n  \"iscsi\",\n  \"iser+tcp\",\n]", `"iscsi, iser+tcp"`}, {`[[portal]]`, `[portal]`},
	} {
		texts = append(texts, edited(t, edit[0], edit[1]))
	}
	for _, text := range texts {
		got, err := load(text)
		if err != nil || !reflect.DeepEqual(got.Server, want.Server) || !reflect.DeepEqual(got.Stores, want.Stores) {
			t.Errorf("%v, or another meaning, for:\n%s", err, text)
		}
	}
}

func TestErrorsGiveTheLineAndTheKey(t *testing.T) {
	_, load := loader(t)
	for _, c := range [][3]string{
		{`version = 1`, ``, `:1: version: is missing`},
		{`version = 1`, "future = 1\nversion = 2", `:2: version: is 2, and this program reads 1`},
		{`state_dir = "state"`, `pprof = true`, `:2: pprof: profiles are served on the metrics address`},
		{`state_dir = "state"`, `metrics = "9287"`, `:2: metrics: "9287" is not HOST:PORT`},
		{`:3260`, `:99999`, `:5: portal.listen: "127.0.0.1:99999" is not an address`},
		{`"iser+tcp"`, `"tcp"`, `:6: portal.transports: unknown transport "tcp"`},
		{`127.0.0.1`, `192.0.2.1`, `:32: target.allow: iqn.2026-01.com.example:two would be open to anyone`},
		{`lun = 0`, `lun = -1`, `:15: target.disk.lun: "-1" is not a LUN`},
		{`lun = 0`, `lun = 1.5`, `:15: target.disk.lun: needs a whole number`},
		{`lun = 1`, `lun = 0`, `:22: target.disk.lun: iqn.2026-01.com.example:one has two disks as LUN 0`},
		{`lun = 1`, ``, `:21: target.disk.lun: is missing`},
		{`lun = 5`, `lun = 16384`, `:36: target.disk.lun: LUN 16384 is too high`},
		{`lun = 1`, "lun = 1\nreadonly = true", `:23: target.disk.readonly: unknown key; the keys here are lun, path`},
		{`lun = 1`, "lun = 1\nblock_size = 1000", `:23: target.disk.block_size:`},
		{`lun = 1`, "lun = 1\niops = -1", `:23: target.disk.iops: a limit of -1 IOPS is negative`},
		{`user = "host"`, "user = 'host'\nbandwidth = '1MB'", `:29: target.allow.bandwidth: "1MB": MB may mean`},
		{`lun = 1`, "lun = 1\nLUN = 2", `:22: target.disk.lun: is spelled in two ways`},
		{`"10G"`, `"10GB"`, `:17: target.disk.size: "10GB": GB may mean`},
		{`"10G"`, `10`, `:17: target.disk.size: 10 bytes are less than one block`},
		{`"10G"`, `10G`, `:17: target.disk`},
		{`"10G"`, `“10G”`, `plain double quotes`},
		{`= true`, `= True`, `:18: target.disk.read_only:`},
		{`"my d`, `"~/my d`, `:16: target.disk.path: ~ and $ are not expanded`},
		{`"my dí`, "\"my d\xed", `save the file as UTF-8`},
		{`"3000000000000abc"`, `"3abc"`, `:19: target.disk.naa:`},
		{`null:1M`, `my dísks/a.img`, `:23: target.disk.path: the disk`},
		{`null:1M`, `rbd:image`, `:23: target.disk.path: "rbd:image" lacks a pool`},
		{`"192.0.2.0/24"`, `""`, `:27: target.allow.network: is empty`},
		{`192.0.2.0/24`, `192.0.2.0/33`, `:27: target.allow.network: "192.0.2.0/33" is not a network`},
		{`example:host`, `example:*`, `:26: target.allow.initiator:`},
		{`[[target.allow]]`, "[[target.allow]]\n[[target.allow]]", `:25: target.allow: names nobody`},
		{`user = "host"`, ``, `:25: target.allow.user: is missing`},
		{`"secret"`, `"absent"`, `:29: target.allow.secret_file: open `},
		{`secret_file = "secret"`, `secret = ` + secret, `:29: `},
		{`secret_file = "secret"`, `secret = "\` + secret + `"`, `:29: `},
		{`"7=1"`, `"7=2"`, `:30: target.allow.luns: a rule maps LUN 2`},
		{`"7=1"`, `"0=1"`, `:30: target.allow.luns: has LUN 0 twice`},
		{`example:two`, `example:ONE`, `:33: target.name: there are two targets named`},
		{`lun = 5`, `lun = ` + strings.Repeat("[", 1<<20), `:36: nested`},
		{`lun = 5`, strings.Repeat("a.", 1<<20) + `b = 5`, `:36: nested`},
		{`lun = 5`, "\x00", `is not text`},
		{`lun = 5`, strings.Repeat(" ", MaxText), `is over 16 MiB`},
	} {
		_, err := load(edited(t, c[0], c[1]))
		if err == nil || !strings.Contains(err.Error(), c[2]) || !strings.Contains(err.Error(), "target.toml") || strings.Contains(err.Error(), secret[:4]+"-") {
			t.Errorf("with %.40q: got %v, want %q", c[1], err, c[2])
		}
	}
}

func TestLimits(t *testing.T) {
	_, load := loader(t)
	text := edited(t, `lun = 1`, "lun = 1\niops = 1\nbandwidth = 0")
	plan, err := load(strings.Replace(text, `user = "host"`, "user = 'host'\nbandwidth = '1 GiB/s'", 1))
	must(t, err)
	if first := plan.Server.Targets[0]; first.Disks[1].Limit != (target.Limit{IOPS: 1}) || first.Access[0].Limit != (target.Limit{Bandwidth: 1 << 30}) {
		t.Errorf("the target is %+v", first)
	}
	if len(plan.Warnings) != 1 || !strings.Contains(plan.Warnings[0].Error(), ":23: target.disk.iops: at 1 IOPS") {
		t.Errorf("the warnings are %v", plan.Warnings)
	}
}

func TestEveryNameOfAFileGivesOneName(t *testing.T) {
	dir, _ := loader(t)
	must(t, os.MkdirAll(dir+"/real/deep", 0o700))
	for link, to := range map[string]string{"short": "real/deep", "dangling": "short/../disk", "loop": "loop", "device": "/dev/stdin"} {
		must(t, os.Symlink(to, filepath.Join(dir, link)))
	}
	for path, want := range map[string]string{
		"/real/./disk": dir + "/real/disk", "/short/../disk": dir + "/real/disk", "/dangling": dir + "/real/disk",
		"/loop": dir + "/loop", "/device": "/dev/stdin",
	} {
		if got, _ := stableName(dir+path, os.Readlink); got != want {
			t.Errorf("%s is named %s, want %s", path, got, want)
		}
	}
}

// FuzzParse also finds the line of every key that a file can be blamed for.
func FuzzParse(f *testing.F) {
	f.Add(clean)
	f.Add("version = 1\ntarget = [{name = '''\na = b\n''', disk = [{lun = 1}]}]")
	f.Fuzz(func(t *testing.T, text string) {
		file := &source{text: text}
		if _, err := file.parse(); err != nil {
			_ = file.Explain(err).Error()
		} else if line := file.lineOf(Key{"target", 0, "disk", 0, "lun"}); line < 1 || line > 1+strings.Count(text, "\n") {
			t.Errorf("there is no line %d", line)
		}
	})
}

func TestAMissingDeviceIsNeverCreated(t *testing.T) {
	for path, want := range map[string]bool{"/dev/vg0/absent": false, "/dev/shm/absent": true, "/srv/absent": true} {
		disk := Disk{LUN: new(0), Path: path, Size: "1G", Create: true}
		plan, err := (&Config{Targets: []Target{{Name: "iqn.2026-01.com.example:t", Disks: []Disk{disk}}}}).Plan("/", &source{}, os.Readlink)
		if err != nil || plan.Stores[0].Create != want {
			t.Errorf("%s: got %+v, %v", path, plan, err)
		}
	}
}

func TestANoBreakSpaceIsNamed(t *testing.T) {
	if _, err := Parse("version =\u00a01"); err == nil || !strings.Contains(err.Error(), "no-break space") {
		t.Error(err)
	}
}
