package migrate

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/target"
)

var samples = []string{"testdata/lio.json", "testdata/tgt.conf", "testdata/gotgt.json"}

func TestSamples(t *testing.T) {
	for _, path := range samples {
		text, err := config.ReadText(path)
		if err != nil {
			t.Fatal(err)
		}
		result, err := Import(path, text, nil)
		if err != nil {
			t.Fatal(err)
		}
		var got strings.Builder
		for _, note := range result.Notes {
			fmt.Fprintln(&got, "#", note)
		}
		_ = result.Config.Write(&got)
		if want, _ := os.ReadFile(path + ".toml"); got.String() != string(want) {
			t.Errorf("%s became:\n%s", path, &got)
		}
	}
}

func TestRefusalsNameTheCauseAndNoSecret(t *testing.T) {
	for text, want := range map[string]string{
		"":            "describes no targets",
		"version = 1": "describes no targets",
		"{\"storages\": [{\"path\": \"file:/caf\xe9\"}]}": "is not UTF-8",
		`{"other": 1}`:          "describes no targets",
		"{\n\"storages\": [,]}": "peer:2: invalid character",
		"{\"storage_objects\":\n[{\"size\": \"1\"}]}": "peer:2: storage_objects.size cannot be a JSON string",
		"\n<target a>\n":                                "peer:2: <target> is never closed",
		"<target a>\n</backing-store>":                  "peer:2: this does not close",
		"<target a>\n!hunter2\n</target>":               "peer:2: this is neither",
		"<target a>\ninclude absent\n</target>":         "peer:2: the included file",
		"<target a>\ninclude absent*\n</target>":        "peer:2: no file matches",
		"incominguser a hunter2\n<target a>\n</target>": "incominguser is outside any <target>",
	} {
		if _, err := Import("peer", text, nil); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestCaseAndSpacesInLIOsWordsChangeNothing(t *testing.T) {
	text, _ := config.ReadText(samples[0])
	want, _ := Import(samples[0], text, nil)
	got, err := Import(samples[0], strings.NewReplacer(`"iscsi"`, `" iSCSI"`, `"block"`, `"Block "`).Replace(text), nil)
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("%v, %+v", err, got)
	}
}

func TestAFileThatIncludesItselfIsRefused(t *testing.T) {
	path := t.TempDir() + "/targets.conf"
	if err := os.WriteFile(path, []byte("include *"), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := Import(path, "include *", nil); err == nil || !strings.Contains(err.Error(), "includes itself") {
		t.Error(err)
	}
}

func TestRulesThatCannotBeKeptAdmitNobody(t *testing.T) {
	for _, rule := range []string{
		"initiator-address host.example.com", "initiator-address", "initiator-name any", "initiator-name",
		"initiator-name iqn.2026-01.com.example:*", "incominguser ann", "incominguser",
	} {
		result, err := Import("peer", "<target iqn.2026-01.com.example:a>\nbacking-store /a\n"+rule+"\n</target>", nil)
		if err != nil || len(result.Config.Targets) != 0 {
			t.Errorf("%s: %v, %+v", rule, err, result)
		}
	}
}

// TestLIOAccessIsKept compares, for random portal groups, what LIO and the result let each
// initiator do.
func TestLIOAccessIsKept(t *testing.T) {
	type object = map[string]any
	names, users := []string{"iqn.2026-01.com.example:a", "iqn.2026-01.com.example:b", "iqn.2026-01.com.example:c"}, []string{"", "ann", "bob"}
	random := rand.New(rand.NewPCG(1, 2))
	coin := func() int { return random.IntN(2) }
	var kept int
	for range 300 {
		needsCHAP, demo, demoReadOnly := coin(), coin(), coin()
		// What LIO gives each initiator: by LUN, 1 to read and 2 to write too.
		type rights struct {
			user string
			luns [2]int
		}
		login := func(o object, user string) object {
			if user != "" {
				o["chap_userid"], o["chap_password"] = user, user+"-secret"
			}
			return o
		}
		everyone := rights{users[random.IntN(3)], [2]int{demo * (2 - demoReadOnly), demo * (2 - demoReadOnly)}}
		lio := map[string]rights{names[0]: everyone, names[1]: everyone, names[2]: everyone}
		var acls []object
		for _, name := range names[:random.IntN(3)] {
			r := rights{users[random.IntN(3)], [2]int{random.IntN(3), random.IntN(3)}}
			var mapped []object
			for lun, right := range r.luns {
				if right > 0 {
					mapped = append(mapped, object{"index": lun, "tpg_lun": lun, "write_protect": right == 1})
				}
			}
			lio[name], acls = r, append(acls, login(object{"node_wwn": name, "mapped_luns": mapped}, r.user))
		}
		text, _ := json.Marshal(object{
			"storage_objects": []object{{"plugin": "block", "name": "0", "dev": "/0"}, {"plugin": "block", "name": "1", "dev": "/1"}},
			"targets": []object{{"fabric": "iscsi", "wwn": "iqn.2026-01.com.example:t", "tpgs": []object{login(object{
				"attributes": object{"authentication": needsCHAP, "generate_node_acls": demo, "demo_mode_write_protect": demoReadOnly},
				"luns":       []object{{"index": 0, "storage_object": "/backstores/block/0"}, {"index": 1, "storage_object": "/backstores/block/1"}},
				"portals":    []object{{"ip_address": "192.0.2.1"}}, "node_acls": acls,
			}, everyone.user)}}},
		})
		result, err := Import("peer", string(text), nil)
		if err != nil {
			t.Fatal(err)
		}
		plan, err := result.Config.Plan("/", unwritten{}, os.Readlink)
		if err != nil {
			t.Fatal(err)
		}
		for _, ours := range plan.Server.Targets {
			for name, r := range lio {
				for _, user := range users {
					for _, disk := range ours.Disks {
						got := rightTo(ours, name, user, disk)
						if got > r.luns[disk.LUN] || got > 0 && needsCHAP == 1 && (user == "" || user != r.user) {
							t.Fatalf("%s as %q has right %d to LUN %d after:\n%s", name, user, got, disk.LUN, text)
						}
						// An initiator with the right credentials keeps all the access that it had.
						if user == r.user && (needsCHAP == 0 || user != "") && got != r.luns[disk.LUN] {
							t.Fatalf("%s has right %d to LUN %d, and had %d, after:\n%s", name, got, disk.LUN, r.luns[disk.LUN], text)
						}
						kept += got
					}
				}
			}
		}
	}
	if kept == 0 {
		t.Error("nobody was ever admitted")
	}
}

// rightTo follows the description of target.Target.Access.
func rightTo(t target.Target, initiator, user string, disk target.Disk) int {
	rules := slices.DeleteFunc(slices.Clone(t.Access), func(r target.Rule) bool { return cmp.Or(r.Initiator, initiator) != initiator })
	if len(rules) > 0 && rules[0].CHAP.User != "" {
		rules = slices.DeleteFunc(rules, func(r target.Rule) bool { return user == "" || r.CHAP.User != user })
	}
	if len(rules) == 0 {
		return 0
	}
	if _, mapped := rules[0].LUNs[disk.LUN]; !mapped && rules[0].LUNs != nil {
		return 0
	}
	if disk.ReadOnly || rules[0].ReadOnly || slices.Contains(rules[0].ReadOnlyLUNs, disk.LUN) {
		return 1
	}
	return 2
}

// FuzzImport checks that whatever is carried over makes a valid file, with rules for every target.
func FuzzImport(f *testing.F) {
	for _, path := range append(samples, "testdata/conf.d/more.conf") {
		text, _ := os.ReadFile(path)
		f.Add(strings.ReplaceAll(string(text), "include", "#"))
	}
	f.Fuzz(func(t *testing.T, text string) {
		if strings.Contains(strings.ToLower(text), "include") {
			t.Skip("it would read this machine's files")
		}
		result, err := Import("peer", text, nil)
		if err != nil {
			if strings.Contains(err.Error(), "cannot be carried over") && !strings.Contains(err.Error(), "discovery") {
				t.Fatalf("the parts passed their checks, and the whole did not: %v", err)
			}
			return
		}
		for _, target := range result.Config.Targets {
			if len(target.Allow) == 0 || len(result.Config.Portals) == 0 {
				t.Fatalf("%s relies on a default", target.Name)
			}
		}
	})
}
