package admin

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/scsi"
	"github.com/goiser/goiser/test/internal/rig"
)

const oneDisk = "[[target.disk]]\nlun = 0\npath = 'memory:1M'\n"

func (s *site) expectHTTP(path string, status int, parts ...string) {
	s.t.Helper()
	response, err := http.Get("http://" + s.metrics + path)
	rig.Check(s.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	rig.Check(s.t, err)
	if response.StatusCode != status {
		s.t.Errorf("%s: %s\n%s", path, response.Status, body)
	}
	for _, part := range parts {
		if !strings.Contains(string(body), part) {
			s.t.Errorf("%s lacks %q:\n%s", path, part, body)
		}
	}
}

func TestStatusAndMetricsShowWhatHappened(t *testing.T) {
	t.Parallel()
	s := newSite(t, oneDisk).start()
	peer := s.login(rig.InitiatorName)
	peer.Attentions(0)
	for range 3 {
		peer.Do(0, scsi.Read(0, 8), 4096, nil)
	}
	const key = "\x00\x00\x00\x00\x00\x00\xbe\xef"
	zeros := strings.Repeat("\x00", 8)
	peer.Do(0, scsi.PersistentReserveOut(scsi.ActionRegister, 0), 0, []byte(zeros+key+zeros))
	peer.Do(0, scsi.PersistentReserveOut(scsi.ActionReserve, scsi.WriteExclusive), 0, []byte(key+zeros+zeros))
	rig.Connect(t, s.address).Step(iscsi.OperationalStage, iscsi.FullFeature, "InitiatorName=iqn.\x1b[2J\u009b\u202e", "TargetName=\x1b]0;absent\a")
	rig.Eventually(t, "the login is counted", func() bool { return len(s.status().LoginFailures) > 0 })

	reads := fmt.Sprintf(`{lun="0",operation="read",target=%q,transport="iscsi"}`, rig.TargetName)
	s.expectHTTP("/metrics", 200,
		"iser_target_commands_total"+reads+" 3\n", "iser_target_transferred_bytes_total"+reads+" 12288\n",
		"iser_target_command_duration_seconds_count"+reads+" 3\n", "iser_target_login_failures_total{reason=",
		fmt.Sprintf("iser_target_sessions{target=%q,transport=\"iscsi\"} 1\n", rig.TargetName))
	s.expectHTTP("/debug/pprof/goroutine?debug=1", 200, "goroutine profile")
	s.expectHTTP("/v1/status", 404)

	disk, err := s.dial("iser+tcp", initiator.Options{})
	rig.Check(t, err)
	stop := make(chan struct{})
	go func() {
		for range stop {
			_, _ = disk.ReadAt(make([]byte, 512), 0)
		}
	}()
	defer close(stop)
	var table string
	rig.Eventually(t, "the table has a rate", func() bool {
		status := rig.Start(t, rig.Command(t, "sh", "-c", `exec "$0"/iser-target status --interval 50ms --config "$1" >&2`, rig.Programs(t), s.file))
		for status.Running() {
			stop <- struct{}{}
		}
		table = strings.Join(strings.Fields(status.Log()), " ")
		return strings.Contains(table, "0 iser+tcp read ")
	})
	for _, part := range []string{"0 ready 1 MiB", "by " + rig.InitiatorName, "beef " + rig.InitiatorName, "iser+tcp window"} {
		if !strings.Contains(table, part) {
			t.Errorf("the table lacks %q: %s", part, table)
		}
	}
	if strings.ContainsAny(s.Log(), "\x1b\a\u009b\u202e") {
		t.Errorf("a peer's controls reach the log: %q", s.Log())
	}
	if info, err := os.Stat(s.path("state/control")); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("the control socket's folder: %v, %v", info.Mode(), err)
	}
}

func TestItTellsSystemdAndStopsGracefully(t *testing.T) {
	t.Parallel()
	s := newSite(t, oneDisk)
	systemd, err := net.ListenPacket("unixgram", "@goiser-test-"+s.address)
	rig.Check(t, err)
	defer systemd.Close()
	expectNotice := func(want string) {
		t.Helper()
		notice := make([]byte, 64)
		rig.Check(t, systemd.SetDeadline(time.Now().Add(rig.Timeout)))
		if n, _, err := systemd.ReadFrom(notice); string(notice[:n]) != want {
			t.Fatalf("systemd got %q, %v; want %s", notice[:n], err, want)
		}
	}
	cmd := rig.Command(t, "iser-target", "serve", "--config", s.file, "--stop-timeout", "10m")
	cmd.Env = append(cmd.Env, "NOTIFY_SOCKET="+systemd.LocalAddr().String())
	s.Process = rig.Start(t, cmd)
	expectNotice("READY=1")
	peer := s.login(rig.InitiatorName) // Ready means listening.
	peer.Attentions(0)

	s.Signal(syscall.SIGTERM)
	expectNotice("STOPPING=1")
	peer.Expect(iscsi.OpAsync)
	peer.Send(peer.Request(iscsi.OpLogout, iscsi.Final, true), nil)
	peer.Expect(iscsi.OpLogoutResponse)
	if status := s.Wait(); status != 0 {
		t.Errorf("exit status %d", status)
	}
}

func TestAnInitiatorThatStaysDoesNotFailTheStop(t *testing.T) {
	t.Parallel()
	address := rig.FreeAddress(t)
	server := rig.ServeProcess(t, "--listen", address, "--iqn", rig.TargetName, "--stop-timeout", "50ms", "null:1M")
	rig.Connect(t, address).Login(rig.InitiatorName, rig.TargetName)
	server.Signal(syscall.SIGTERM)
	if server.Wait() != 0 {
		t.Errorf("exit status %d", server.Wait())
	}
}

func TestFlagsSayWhoGetsIn(t *testing.T) {
	t.Parallel()
	mine, its := initiator.Credentials{User: "me", Secret: "first-secret-123"}, initiator.Credentials{User: "it", Secret: "other-secret-456"}
	s := &site{t: t, dir: t.TempDir(), address: rig.FreeAddress(t)}
	rig.Check(t, os.WriteFile(s.path("chap"), []byte("\ufeffme\r\nfirst-secret-123\r\n"), 0o600))
	for _, c := range []struct {
		allow   string
		options initiator.Options
		admits  bool
	}{
		{"192.0.2.0/24," + rig.InitiatorName, initiator.Options{CHAP: mine, TargetCHAP: its}, true},
		{otherInitiator + ",127.0.0.0/8", initiator.Options{CHAP: mine}, true},
		{otherInitiator + ",192.0.2.0/24", initiator.Options{CHAP: mine}, false},
		{"ANY", initiator.Options{}, false},
	} {
		cmd := rig.Command(t, "iser-target", "serve", "--listen", s.address, "--iqn", rig.TargetName, "--allow", c.allow, "--chap-file", s.path("chap"), "null:1M")
		cmd.Env = append(cmd.Env, "ISER_TARGET_MUTUAL_CHAP_USER="+its.User, "ISER_TARGET_MUTUAL_CHAP_SECRET="+its.Secret)
		server := rig.Start(t, cmd)
		server.URL("iscsi")
		disk, err := s.dial("iscsi", c.options)
		if (err == nil) != c.admits {
			t.Errorf("with --allow %s: %v", c.allow, err)
		}
		if err == nil {
			rig.Check(t, disk.Close())
		}
		server.Kill()
	}
}
