package apiserver

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/goiser/goiser/target/api"
)

const chapSecret = "chap-secret-0123"

func secretHost() api.HostSettings {
	c := api.Credentials{User: "u", Secret: chapSecret}
	return api.HostSettings{
		Name: "h", Initiators: []string{"iqn.2026-01.test:a"}, Networks: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")},
		CHAP: c, MutualCHAP: c, PreviousCHAP: c, PreviousMutualCHAP: c, Limit: api.Limit{IOPS: 5},
	}
}

// callAll calls each method of the inventory on a client, and hands over its arguments and its error.
func callAll(ctx context.Context, client *api.Client, name string, each func(method string, args []any, err error)) {
	samples := map[reflect.Type]any{}
	for _, sample := range []any{
		name, int64(1<<62 + 1), []string{"a@b", "c@d"}, secretHost(), api.LimitChange{IOPS: new(int64(0))},
		api.NewDisk{Name: "d", Pool: "p", Size: 1 << 40, BlockSize: 4096, From: "a@b", Limit: api.Limit{Bandwidth: 9}},
		api.NewExport{Disk: "d", Host: "h", ReadOnly: true, Shared: true},
	} {
		samples[reflect.TypeOf(sample)] = sample
	}
	for method := range reflect.TypeFor[Inventory]().Methods() {
		var args []any
		values := []reflect.Value{reflect.ValueOf(ctx)}
		for i := 1; i < method.Type.NumIn(); i++ {
			args = append(args, samples[method.Type.In(i)])
			values = append(values, reflect.ValueOf(args[i-1]))
		}
		results := reflect.ValueOf(client).MethodByName(method.Name).Call(values)
		err, _ := results[len(results)-1].Interface().(error)
		each(method.Name, args, err)
	}
}

func TestEveryCallArrivesAsItWasMade(t *testing.T) {
	s := newFixture(t).online()
	for _, client := range []*api.Client{s.local(), s.remote(adminToken)} {
		for _, name := range []string{"vm1@a", "/srv/a b/../c.img", "../x", "a?b#c%2F&d=e+f", "ünï\n"} {
			callAll(t.Context(), client, name, func(method string, args []any, err error) {
				got := s.takeCalls()
				check(t, s.note(method, args...))
				if want := s.takeCalls(); err != nil || got != want {
					t.Errorf("%s arrived as %s, with the error %v", want, got, err)
				}
			})
		}
	}
}

func TestANameThatAPathCannotHoldReachesNoOtherObject(t *testing.T) {
	s := newFixture(t)
	for _, name := range []string{"", ".", "..", "/"} {
		if err := s.local().RemoveExport(t.Context(), name, "h"); codeOf(err) != api.Invalid {
			t.Errorf("%q gives %v", name, err)
		}
	}
	if calls := s.takeCalls(); calls != "" {
		t.Errorf("the backend was asked: %s", calls)
	}
}

func TestRefusalsKeepTheirCodeAndText(t *testing.T) {
	s := newFixture(t)
	for code, want := range map[api.Code]int{
		api.Invalid: 400, api.Forbidden: 403, api.NotFound: 404, api.Exists: 409, api.InUse: 409, api.TooLarge: 413,
		api.Unsupported: 422, api.Internal: 500, api.Unavailable: 503, api.Full: 507,
	} {
		s.failWith(code.Errorf("no; do this"))
		if err := s.local().DeleteDisk(t.Context(), "d"); codeOf(err) != code || err.Error() != "no; do this" {
			t.Errorf("%s arrives as %#v", code, err)
		}
		if status, _ := s.send("", "GET /v1/disks", nil); status != want {
			t.Errorf("%s has the status %d", code, status)
		}
	}
	for cause, want := range map[error]api.Code{context.DeadlineExceeded: api.Unavailable, io.EOF: api.Internal} {
		s.failWith(cause)
		if _, err := s.local().Disks(t.Context()); codeOf(err) != want {
			t.Errorf("%v arrives as %#v", cause, err)
		}
	}
	if err := s.local().EndSession(t.Context(), 9); codeOf(err) != api.NotFound {
		t.Errorf("ending no session gives %v", err)
	}
}

func TestBadRequestsReachNoBackend(t *testing.T) {
	s := newFixture(t)
	for _, c := range []struct {
		request, body string
		status        int
		says          string
	}{
		{"POST /v1/exports", `{"disk":"d","host":"h","readonly":true}`, 400, "unknown field .*readonly"},
		{"POST /v1/disks", `{"name":"d","path":"/srv/x"}`, 400, "unknown field .*path"},
		{"POST /v1/disks", `{"name":"d","size":"1G"}`, 400, "size .*whole number"},
		{"POST /v1/disks", `{"name":"d","size":9223372036854775808}`, 400, "size .*whole number"},
		{"POST /v1/disks", `{"name":"d"} {}`, 400, "one object"},
		{"POST /v1/disks", `{"name":"d"`, 400, "ends in the middle"},
		{"POST /v1/disks", "{\"name\":\"\xff\"}", 400, "UTF-8"},
		{"POST /v1/disks", "", 400, "not a JSON object"},
		{"POST /v1/disks", "null", 400, "not a JSON object"},
		{"POST /v1/disks", `{"name":` + strings.Repeat("[", 1e5), 400, "not valid JSON"},
		{"POST /v1/hosts", `{"chap":{"secret":` + chapSecret + `}}`, 400, "not valid JSON"},
		{"POST /v1/hosts", `{"chap":"` + chapSecret + `"}`, 400, "wrong type"},
		{"POST /v1/hosts", `{"networks":["` + chapSecret + `"]}`, 400, "192.0.2.0/24"},
		{"PUT /v1/hosts/a", `{"name":"b"}`, 400, "renamed"},
		{"DELETE /v1/disks/d?dry_run=true", "", 400, "no parameter"},
		{"DELETE /v1/disks/d", `{"dry_run":true}`, 400, "unknown field"},
		{"GET /v1/snapshots?disk=", "", 400, "empty"},
		{"DELETE /v1/disks/a/../b", "", 400, "escaped part"},
		{"DELETE /v1/sessions/all", "", 400, "not a session's ID"},
		{"DELETE /v1/disks", "", 405, `"unsupported".*GET, POST`},
		{"GET /v2/disks", "", 404, `"unsupported".*openapi`},
	} {
		status, answer := s.send("", c.request, strings.NewReader(c.body))
		if status != c.status || !matches(answer, c.says) || strings.Contains(answer, chapSecret) {
			t.Errorf("%s %.60s: %d %s", c.request, c.body, status, answer)
		}
	}
	if calls := s.takeCalls(); calls != "" || strings.Contains(s.logged(), chapSecret) {
		t.Errorf("the backend was asked %q, and the log has:\n%s", calls, s.logged())
	}
}

func TestOversizedRequestsAreRefused(t *testing.T) {
	s := newFixture(t).online()
	huge := strings.Repeat("x", api.MaxRequestSize)
	// A body of unknown length is refused once it passes the limit, and one of known length before it is sent.
	if status, answer := s.send("", "POST /v1/disks", io.MultiReader(strings.NewReader(huge+"x"))); status != 413 {
		t.Errorf("a chunked body gives %d %s", status, answer)
	}
	if status, answer := s.send(adminToken, "POST /v1/disks", strings.NewReader(huge+huge), "Expect: 100-continue"); status != 413 {
		t.Errorf("an announced body gives %d %s", status, answer)
	}
	if _, err := s.local().CreateDisk(t.Context(), api.NewDisk{Name: huge}); codeOf(err) != api.TooLarge {
		t.Errorf("a huge name in a body gives %v", err)
	}
	if _, err := s.local().Disk(t.Context(), huge[:2*maxHeaderSize]); codeOf(err) != api.TooLarge {
		t.Errorf("a huge name in a path gives %v", err)
	}
	if calls := s.takeCalls(); calls != "" {
		t.Errorf("the backend was asked: %.100s", calls)
	}
	long := huge[:api.MaxRequestSize/2]
	s.failWith(api.Invalid.Errorf("%s is too long; shorten it", long))
	_, err := s.local().CreateDisk(t.Context(), api.NewDisk{Name: long})
	if text := fmt.Sprint(err); len(text) > 2*maxQuoted || !strings.HasSuffix(text, "shorten it") || len(s.logged()) > 4*maxQuoted {
		t.Errorf("a long name gives a refusal of %d bytes, and a log of %d", len(text), len(s.logged()))
	}
}

func TestEveryChangeIsLoggedWithWhoMadeItAndNoSecret(t *testing.T) {
	s := newFixture(t).online()
	for by, client := range map[string]*api.Client{
		fmt.Sprintf("uid %d, pid %d", os.Geteuid(), os.Getpid()): s.local(),
		"token admin":       s.remote(adminToken),
		"certificate CN=ci": s.remote("", s.authority.Client(t, "ci", lifetime)),
	} {
		before := len(s.logged())
		callAll(t.Context(), client, "a\nforged", func(method string, _ []any, err error) {
			check(t, err)
			line := s.logged()[before:]
			before += len(line)
			isRead := !matches(method, "^[A-Z][a-z]+[A-Z]") // A read is named by one word.
			if isRead && line != "" || !isRead && !matches(line, `^[^\n]*API change\t\{"action": "`+method+`".*"by": "`+by+`[^\n]*\n$`) {
				t.Errorf("%s by %s is logged as %q", method, by, line)
			}
		})
	}
	s.failWith(api.Exists.Errorf("taken"))
	_, _ = s.local().AddHost(t.Context(), secretHost())
	s.failWith(api.Unavailable.Errorf("stalled"))
	_, _ = s.local().SetHost(t.Context(), secretHost())
	_, _ = s.remote(chapSecret).Disks(t.Context())
	log := s.logged()
	if !matches(log, `refused\t.*AddHost.*taken`) || !matches(log, `may yet take effect\t.*SetHost`) || matches(log, chapSecret+"|"+adminToken) {
		t.Errorf("the log has:\n%s", log)
	}
}

func TestASecretThatJSONWouldAlterIsRefused(t *testing.T) {
	host := secretHost()
	host.MutualCHAP.Secret = "binary\xff\xfe-secret"
	if _, err := newFixture(t).local().AddHost(t.Context(), host); codeOf(err) != api.Invalid {
		t.Errorf("got %v", err)
	}
}

// Earlier builds of the command line print the body of a refused reload as it is.
func TestReloadAnswersAsItAlwaysHas(t *testing.T) {
	s := newFixture(t)
	_, err := s.local().Reload(t.Context(), api.ReloadOptions{Force: true, DryRun: true})
	if calls := s.takeCalls(); err != nil || calls != `Reload [{"Force":true,"DryRun":true}]` || s.logged() != "" {
		t.Errorf("a dry run arrives as %s, with %v and the log %q", calls, err, s.logged())
	}
	s.failWith(errors.New("nothing changed: a reason"))
	if status, answer := s.send("", "POST /v1/reload?unknown=1", nil); status != http.StatusConflict || answer != "nothing changed: a reason\n" {
		t.Errorf("got %d %q", status, answer)
	}
	if _, err := s.local().Reload(t.Context(), api.ReloadOptions{}); fmt.Sprint(err) != "nothing changed: a reason" {
		t.Errorf("got %v", err)
	}
}

func TestEmptyListsAreNotNull(t *testing.T) {
	s := newFixture(t)
	for _, list := range []string{"pools", "disks", "snapshots", "hosts", "exports", "sessions"} {
		if _, answer := s.send("", "GET /v1/"+list, nil); answer != "[]\n" {
			t.Errorf("%s: %q", list, answer)
		}
	}
}
