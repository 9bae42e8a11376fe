package initiator

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goiser/goiser/internal/iscsi"
)

var goodURLs = map[string]URL{
	"iscsi://host":                       {Transport: TCP, Host: "host", Port: 3260, LUN: NoLUN},
	"ISER+TCP://[::1]:99/iqn.a:b/7/\r\n": {Transport: ISERTCP, Host: "::1", Port: 99, Target: "iqn.a:b", LUN: 7},
	"iser://[fe80::1%ib0]/iqn.a%3Ab":     {Transport: ISER, Host: "fe80::1%ib0", Port: 3260, Target: "iqn.a:b", LUN: NoLUN},
	"iscsi://u%41hush@h/t/0?iser":        {Transport: ISER, Host: "h", Port: 3260, Target: "t", CHAP: Credentials{User: "u", Secret: "41hush"}},
	"iscsi://u:hush@h/t/0?force_usn=1":   {Transport: TCP, Host: "h", Port: 3260, Target: "t", CHAP: Credentials{User: "u", Secret: "hush"}},
	"iscsi://iqn.a:b%hush/@?:%@h/t/0?target_user=v&target_password=hush@=&header_digest=CRC32C&data_digest=none&auth=sha-256": {
		Transport: TCP, Host: "h", Port: 3260, Target: "t",
		CHAP: Credentials{User: "iqn.a:b", Secret: "hush/@?:%"}, TargetCHAP: Credentials{User: "v", Secret: "hush@="},
		headerDigest: digestCRC32C, dataDigest: digestNone, algorithm: iscsi.SHA256,
	},
}

var badURLs = map[string]string{
	"u%hush@host/t/0":                           "begin it with",
	"http://u%hush@host":                        "begin it with",
	"iscsi://":                                  "host",
	"iscsi://u%hush/t/0":                        "host",
	"iscsi://::1/t/0":                           "brackets",
	"iscsi://u:hush/t/0":                        "port",
	"iscsi://h:0":                               "port",
	"iscsi://h/t/16384":                         "LUN",
	"iscsi://h/t/-1":                            "LUN",
	"iscsi://h//0":                              "target name",
	"iscsi://h/t%0a/0":                          "target name",
	"iscsi://h/t%/0":                            "%25",
	"iscsi://h/t/0?target_pasword=hush":         "unknown",
	"iscsi://h/t/0?target_password=a&hush":      "unknown",
	"iscsi://h/t/0?auth=hush":                   "md5",
	"iser://h/t/0?header_digest=crc32c":         "no digests",
	"iscsi://h/" + strings.Repeat("hush", 2000): "at most",
}

func TestParseURL(t *testing.T) {
	for text, want := range goodURLs {
		got, err := ParseURL(text)
		if err != nil || got != want {
			t.Errorf("%q gave %#v, %v", text, got, err)
		}
		if shown := fmt.Sprintf("%v %+v %#v", got, got, got); strings.Contains(shown, "hush") {
			t.Errorf("a secret is in %s", shown)
		}
	}
	for text, mention := range badURLs {
		if _, err := ParseURL(text); err == nil || !strings.Contains(err.Error(), mention) || strings.Contains(err.Error(), "hush") {
			t.Errorf("%.60q gave %v, want %q and no secret", text, err, mention)
		}
	}
}

func FuzzParseURL(f *testing.F) {
	for text := range goodURLs {
		f.Add(text)
	}
	for text := range badURLs {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		u, err := ParseURL(text)
		if err != nil {
			return
		}
		want := URL{Transport: u.Transport, Host: u.Host, Port: u.Port, Target: u.Target, LUN: u.LUN}
		if again, err := ParseURL(u.String()); err != nil || again != want {
			t.Errorf("%q is shown as %q, which gives %#v, %v", text, u, again, err)
		}
	})
}

func TestNameInOpenISCSIsFile(t *testing.T) {
	for text, want := range map[string]string{
		"## Do not edit\n#InitiatorName=iqn.old\nInitiatorAlias=x\nInitiatorName=iqn.a:b\n": "iqn.a:b",
		"\ufeff InitiatorName = iqn.a:b # mine\r\n":                                         "iqn.a:b",
		"GenerateName=yes\nInitiatorName=\n":                                                "",
	} {
		if got := nameIn(text); got != want {
			t.Errorf("%q gave %q", text, got)
		}
	}
}

func TestGeneratedNameIsKept(t *testing.T) {
	path := filepath.Join(t.TempDir(), "state", nameFile)
	name, err := keptName(path)
	if err != nil || !iscsi.IsStandardName(name) {
		t.Fatalf("got %q, %v", name, err)
	}
	for text, want := range map[string]string{`{"version":1,"state":{"name":"iqn.kept"}}`: "iqn.kept", `{"version":1,"state":{}}`: ""} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if got, err := keptName(path); got != want || (err != nil) != (want == "") {
			t.Errorf("%s gave %q, %v", text, got, err)
		}
	}
}
