package apiserver

import (
	"crypto/tls"
	"io"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goiser/goiser/internal/certtest"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/target/api"
)

const lifetime = certtest.Lifetime

func matches(text, pattern string) bool { return regexp.MustCompile(pattern).MatchString(text) }

func (s *fixture) admits(client *api.Client) bool {
	s.t.Helper()
	_, err := client.Disks(s.t.Context())
	if err != nil && codeOf(err) != api.Unauthorized {
		s.t.Fatal(err)
	}
	return err == nil
}

func TestStrangersGetNothing(t *testing.T) {
	s := newFixture(t).online()
	for who, client := range map[string]*api.Client{
		"no token":                      s.remote(""),
		"a token's start":               s.remote(adminToken[:len(adminToken)-1]),
		"a token's name":                s.remote("admin"),
		"another authority's client":    s.remote("", certtest.NewAuthority(t).Client(t, "ci", lifetime)),
		"an expired certificate":        s.remote("", s.authority.Client(t, "ci", -time.Hour)),
		"a server's certificate":        s.remote("", s.authority.Server(t)),
		"a wrong token and a good cert": s.remote("wrong", s.authority.Client(t, "ci", lifetime)),
	} {
		callAll(t.Context(), client, "d", func(method string, _ []any, err error) {
			if codeOf(err) != api.Unauthorized {
				t.Errorf("%s with %s gives %v", method, who, err)
			}
		})
	}
	for _, request := range []string{"GET /v1/status", "GET /v1/openapi.json", "POST /v1/reload", "GET /absent"} {
		if status, _ := s.send("wrong", request, nil); status != 401 {
			t.Errorf("%s gives %d", request, status)
		}
	}
	plain, err := net.Dial("tcp", s.addr())
	check(t, err)
	defer plain.Close()
	_, err = io.WriteString(plain, "GET /v1/disks HTTP/1.0\r\nAuthorization: Bearer "+adminToken+"\r\n\r\n")
	check(t, err)
	if answer, _ := io.ReadAll(plain); strings.Contains(string(answer), " 200 ") {
		t.Errorf("plain HTTP gets %q", answer)
	}
	if calls := s.takeCalls(); calls != "" {
		t.Errorf("the backend was asked: %s", calls)
	}
	if lines := strings.Count(s.logged(), "API request refused"); lines == 0 || lines > 5*unauthenticatedLines {
		t.Errorf("the refusals have %d lines in the log", lines)
	}
}

func TestAReadOnlyTokenChangesNothing(t *testing.T) {
	s := newFixture(t).online()
	for _, route := range routes(Backend{Inventory: recorder{s}}) {
		request := route.method + " " + regexp.MustCompile(`\{\w+\}`).ReplaceAllString(route.path, "1")
		status, answer := s.send(readerToken, request, strings.NewReader("{}"))
		if calls := s.takeCalls(); route.method == "GET" && status != 200 || route.method != "GET" && (status != 403 || calls != "") {
			t.Errorf("%s gives %d %s, and asks %q", request, status, answer, calls)
		}
	}
	if err := s.remote(readerToken, s.authority.Client(t, "ci", lifetime)).DeleteDisk(t.Context(), "d"); codeOf(err) != api.Forbidden {
		t.Errorf("beside a certificate, it gives %v", err)
	}
}

func TestWhatNoTokenMayDo(t *testing.T) {
	s := newFixture(t).online()
	if _, err := s.remote(adminToken).Reload(t.Context(), api.ReloadOptions{}); codeOf(err) != api.Forbidden {
		t.Errorf("a reload gives %v", err)
	}
	if status, _ := s.send(adminToken, "POST /v1/snapshots/a@b/revert", nil, "Sec-Fetch-Site: cross-site"); status != 403 {
		t.Errorf("a change from another site's page gives %d", status)
	}
	if calls := s.takeCalls(); calls != "" {
		t.Errorf("the backend was asked: %s", calls)
	}
}

func TestRevokingReachesOpenConnections(t *testing.T) {
	s := newFixture(t).online()
	byToken, byCertificate := s.remote(adminToken), s.remote("", s.authority.Client(t, "ci", lifetime))
	if !s.admits(byToken) || !s.admits(byCertificate) {
		t.Fatal("a client is refused at first")
	}
	const newToken = "another-0123456789abcdef"
	s.settings.Tokens = []config.Token{{Name: "admin", Secret: newToken}, {Name: "new", Secret: newToken + "2"}}
	s.settings.ClientCAFile = certtest.NewAuthority(t).File
	preview := s.Preview(s.settings)
	if !s.admits(byToken) || !s.admits(byCertificate) {
		t.Error("a preview has revoked access")
	}
	want := []string{"changed the API's client_ca", "removed the API token reader", "changed the API token admin", "added the API token new"}
	if changes := s.Configure(s.settings).Changes; !slices.Equal(changes, want) || !slices.Equal(preview, want) {
		t.Errorf("the changes are %q, after the preview %q", changes, preview)
	}
	if s.admits(byToken) || s.admits(byCertificate) || !s.admits(s.remote(newToken)) {
		t.Error("the former settings are still in force")
	}
}

func TestACertificateIsRenewedAndABrokenOneIsNot(t *testing.T) {
	s := newFixture(t).online()
	check(t, os.WriteFile(s.settings.KeyFile, []byte("half written"), 0o600))
	s.settings.Tokens = s.settings.Tokens[1:]
	if report := s.Configure(s.settings); !matches(strings.Join(report.Warnings, ""), "keeps its former certificate") {
		t.Errorf("got %+v", report)
	}
	if s.admits(s.remote(adminToken)) || !s.admits(s.remote(readerToken)) {
		t.Error("a broken key has kept a token from being revoked, or has stopped the API")
	}
	s.authority = certtest.NewAuthority(t)
	files := s.authority.Server(t)
	s.settings.CertificateFile, s.settings.KeyFile = files.Certificate, files.Key
	if report := s.Configure(s.settings); !slices.Equal(report.Changes, []string{"changed the API's certificate"}) || !s.admits(s.remote(readerToken)) {
		t.Errorf("got %+v", report)
	}
}

func TestABrokenAuthorityAdmitsNoCertificate(t *testing.T) {
	s := newFixture(t).online()
	client := s.remote("", s.authority.Client(t, "ci", lifetime))
	check(t, os.Truncate(s.settings.ClientCAFile, 0))
	if report := s.Configure(s.settings); len(report.Warnings) != 1 || s.admits(client) || !s.admits(s.remote(adminToken)) {
		t.Errorf("got %+v", report)
	}
}

func TestFilesThatDoNotAnswerHoldUpNoReload(t *testing.T) {
	t.Parallel()
	s := newFixture(t).online()
	byCertificate := s.remote("", s.authority.Client(t, "ci", lifetime))
	authority, err := os.ReadFile(s.settings.ClientCAFile)
	check(t, err)
	check(t, os.Remove(s.settings.ClientCAFile))
	check(t, syscall.Mkfifo(s.settings.ClientCAFile, 0o600)) // Opening it blocks until there is a writer.
	s.settings.Tokens = s.settings.Tokens[1:]
	if report := s.Configure(s.settings); !slices.Equal(report.Warnings, []string{slowFiles}) || s.admits(s.remote(adminToken)) || s.admits(byCertificate) {
		t.Errorf("got %+v", report)
	}
	check(t, os.WriteFile(s.settings.ClientCAFile, authority, 0o600))
	eventually(t, "the authority takes effect", func() bool { return s.admits(byCertificate) })
}

func TestFaultsAtTheStartAreOutlasted(t *testing.T) {
	t.Parallel()
	s := newFixture(t)
	// No other test uses this address, so its port stays free once it is released.
	occupant, err := net.Listen("tcp", "127.0.16.1:0")
	check(t, err)
	defer occupant.Close()
	files := s.authority.Server(t, net.IPv4(127, 0, 16, 1))
	s.settings.Listen, s.settings.CertificateFile, s.settings.KeyFile = occupant.Addr().String(), files.Certificate, files.Key+".later"
	if report := s.Configure(s.settings); !matches(strings.Join(report.Warnings, ""), "not on the network.*no such file") {
		t.Errorf("got %+v", report)
	}
	check(t, os.Rename(files.Key, s.settings.KeyFile))
	eventually(t, "the address is found to be taken", func() bool { return strings.Contains(s.logged(), "address already in use") })
	check(t, occupant.Close())
	eventually(t, "the API listens", func() bool { return s.addr() != "" })
	if !s.admits(s.remote(adminToken)) {
		t.Error("the token is refused")
	}
}

func TestRemovingTheSettingsClosesTheListener(t *testing.T) {
	s := newFixture(t)
	files := s.authority.Server(t, net.IPv4(127, 0, 16, 2))
	s.settings.Listen, s.settings.CertificateFile, s.settings.KeyFile = "127.0.16.2:0", files.Certificate, files.Key
	client := s.online().remote(adminToken)
	if !s.admits(client) {
		t.Fatal("the token is refused")
	}
	s.Configure(config.API{})
	if _, err := client.Disks(t.Context()); err == nil || codeOf(err) != "" {
		t.Errorf("an unreachable server gives %#v", err)
	}
	if !s.admits(s.local()) {
		t.Error("the control socket is closed too")
	}
}

func TestSilentConnectionsKeepNobodyOut(t *testing.T) {
	s := newFixture(t).online()
	var silent []net.Conn
	for range maxUnauthenticated + 1 {
		conn, err := net.Dial("tcp", s.addr())
		check(t, err)
		defer conn.Close()
		silent = append(silent, conn)
	}
	check(t, silent[0].SetReadDeadline(time.Now().Add(clientTimeout*2/3)))
	if _, err := silent[0].Read(make([]byte, 1)); os.IsTimeout(err) {
		t.Error("the oldest silent connection stays open")
	}
	if !s.admits(s.remote(adminToken)) {
		t.Error("the token is refused")
	}
}

func TestTheClientSendsItsTokenOnlyToATrustedServer(t *testing.T) {
	s := newFixture(t).online()
	for _, url := range []string{"http://" + s.addr(), s.addr(), "https://admin:" + adminToken + "@" + s.addr(), "https://"} {
		if _, err := api.Remote(url, adminToken, nil); err == nil || strings.Contains(err.Error(), adminToken) {
			t.Errorf("%s gives %v", url, err)
		}
	}
	client, err := api.Remote("https://"+s.addr(), adminToken, &tls.Config{RootCAs: certtest.NewAuthority(t).Pool()})
	check(t, err)
	if _, err := client.Disks(t.Context()); err == nil || !strings.Contains(err.Error(), "trust the authority") || s.takeCalls() != "" {
		t.Errorf("got %v", err)
	}
}
