package api_test

import (
	"net"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/certtest"
	"github.com/goiser/goiser/target/api"
	"github.com/goiser/goiser/test/internal/rig"
)

func expect(t *testing.T, result rig.Result, status int, pattern string) {
	t.Helper()
	if result.Status != status || !regexp.MustCompile(pattern).MatchString(result.Stdout+result.Stderr) {
		t.Errorf("got %+v, want status %d and %q", result, status, pattern)
	}
}

func TestARemoteAdministratorProvisionsADisk(t *testing.T) {
	t.Parallel()
	const host, secret = "iqn.2026-01.test.lab:a", "chap-secret-0123"
	s := newSite(t).start()
	admin, reader := "--token-file="+s.path("admin.token"), "--token-file="+s.path("reader.token")
	certificate, chap := s.authority.Client(t, "ci", certtest.Lifetime), s.write("a.chap", "a\n"+secret+"\n")

	expect(t, s.remote("disk", "create", "d", "--size=1M", reader), 1, "reader is read-only")
	expect(t, s.remote("disk", "list", "--token-file", s.write("wrong.token", secret)), 1, "not one of this server's")
	expect(t, s.remote("disk", "create", "d", "--size=1M", "--certificate-file", certificate.Certificate, "--key-file", certificate.Key), 0, "1 MiB")
	expect(t, s.remote("host", "add", "a", "--initiator", host, "--chap-file", chap, admin), 0, "CHAP user: +a\n")
	url, _, _ := strings.Cut(s.remote("export", "add", "d", "--host=a", admin).Stdout, "\n")
	expect(t, rig.Try(t, rig.Command(t, "iser-init", "info", url, "--initiator-name", host, "--chap-file", chap)), 0, "1 MiB")
	expect(t, rig.Try(t, rig.Command(t, "iser-init", "info", url, "--initiator-name", host)), 1, "CHAP|uthentic")

	shown := s.remote("host", "show", "a", "--json", reader)
	expect(t, shown, 0, `"disk": "d"`)
	expect(t, s.remote("status", "--interval=0", reader), 0, "ready +1 MiB .* d\n")
	expect(t, s.local("export", "remove", "d", "--host=a"), 0, "removed the export")
	changes := regexp.MustCompile(`(?s)"CreateDisk"[^\n]*"certificate CN=ci.*"AddHost"[^\n]*"token admin".*"RemoveExport"[^\n]*"uid \d+, pid \d+"`)
	rig.Eventually(t, "the log says who made each change", func() bool { return changes.MatchString(s.Log()) })
	if text := shown.Stdout + s.Log(); strings.Contains(text, secret) || strings.Contains(text, adminToken) {
		t.Errorf("a secret has come out:\n%s", text)
	}
}

func TestAReloadChangesTheTokensWholeOrNotAtAll(t *testing.T) {
	t.Parallel()
	s := newSite(t).start()
	admits := func(client *api.Client) bool {
		_, err := client.Pools(t.Context())
		return err == nil
	}
	admin, reader := s.client(adminToken), s.client(readerToken)
	s.configure(adminEntry + "misspelt = true\n")
	expect(t, s.local("reload"), 1, "nothing changed")
	s.configure(adminEntry)
	expect(t, s.local("reload", "--dry-run"), 0, "^removed the API token reader\n")
	if !admits(reader) || !admits(admin) {
		t.Fatal("a refused reload or a dry run has revoked a token")
	}
	expect(t, s.local("reload"), 0, "^removed the API token reader\n$")
	if admits(reader) {
		t.Error("the token still works")
	}
	s.write("admin.token", adminToken+"-new")
	s.Signal(syscall.SIGHUP)
	rig.Eventually(t, "the new secret works", func() bool { return admits(s.client(adminToken + "-new")) })
	if admits(admin) {
		t.Error("the former secret still works")
	}
}

func TestAClientOutlastsARestart(t *testing.T) {
	t.Parallel()
	s := newSite(t).start()
	client, wanted := s.client(adminToken), api.NewDisk{Name: "d", Size: 1 << 20}
	before, err := client.CreateDisk(t.Context(), wanted)
	rig.Check(t, err)
	s.Restart()
	if after, err := client.CreateDisk(t.Context(), wanted); err != nil || after.NAA != before.NAA {
		t.Errorf("asking again gives %+v, %v", after, err)
	}
}

func TestAFaultOfTheAPILeavesTheDisksServed(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	occupant, err := net.Listen("tcp", s.address)
	rig.Check(t, err)
	defer occupant.Close()
	rig.Check(t, os.Rename(s.files.Key, s.path("key")))
	disk, err := initiator.Dial(t.Context(), s.start().URL("iscsi"), initiator.Options{InitiatorName: rig.InitiatorName})
	rig.Check(t, err)
	defer disk.Close()
	rig.Check(t, os.Rename(s.path("key"), s.files.Key))
	expect(t, s.local("reload"), 0, "warning: the API is not on the network: .*address already in use")
	rig.Check(t, occupant.Close())
	client := s.client(readerToken)
	rig.Eventually(t, "the API shows the session", func() bool {
		sessions, err := client.Sessions(t.Context())
		return err == nil && len(sessions) == 1
	})
}
