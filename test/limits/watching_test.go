package limits

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/target/api"
	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

// targetProcess is iser-target with a pool. The host "hog" keeps its disk "vm1" at a limit, and has a quiet "vm2"
// too. A stranger has read from the disk of the command line.
type targetProcess struct {
	t              *testing.T
	state, metrics string
	load           *rig.Load
}

func newTargetProcess(t *testing.T) *targetProcess {
	s, address := &targetProcess{t: t, state: t.TempDir(), metrics: rig.FreeAddress(t)}, rig.FreeAddress(t)
	rig.ServeProcess(t, "--listen", address, "--iqn", rig.TargetName, "--state-dir", s.state, "--metrics", s.metrics, "--pool", t.TempDir(), "memory:1M")
	s.run("host", "add", "hog", "--initiator", "iqn.hog", "--iops", "5000", "--bandwidth", "1G")
	var exports [2]api.Export
	for i := range exports {
		disk := fmt.Sprint("vm", i+1)
		s.run("disk", "create", disk, "--size", "1M", "--iops", "100", "--bandwidth", "100M")
		s.decode(&exports[i], "export", "add", disk, "--host", "hog")
	}
	login(t, address, "iqn.stranger").read(0)
	login(t, address, "iqn.hog").read(exports[1].LUN)
	rig.Connect(t, address).Step(iscsi.OperationalStage, iscsi.FullFeature, "InitiatorName=iqn.lost", "TargetName=iqn.absent")
	s.load = rig.StartLoad(t, rig.Dial(t, exports[0].URLs[0], initiator.Options{InitiatorName: "iqn.hog"}), 8, 4096)
	s.load.Advance(t, 20)
	return s
}

func (s *targetProcess) run(args ...string) string {
	s.t.Helper()
	return rig.Run(s.t, "iser-target", append(args, "--state-dir", s.state)...)
}

func (s *targetProcess) decode(answer any, args ...string) {
	s.t.Helper()
	rig.Check(s.t, json.Unmarshal([]byte(s.run(append(args, "--json")...)), answer))
}

// expectOutput runs a command until its output matches, since a loaded machine can leave an interval empty.
func (s *targetProcess) expectOutput(pattern string, args ...string) {
	s.t.Helper()
	rig.Eventually(s.t, fmt.Sprintf("%q prints %s", args, pattern), func() bool { return regexp.MustCompile(pattern).MatchString(s.run(args...)) })
}

func (s *targetProcess) scrape() string {
	response, err := http.Get("http://" + s.metrics + "/metrics")
	rig.Check(s.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != http.StatusOK {
		s.t.Fatalf("the metrics gave %s, %v: %s", response.Status, err, body)
	}
	return string(body)
}

func TestBusyHostIsFoundAndItsSessionEnded(t *testing.T) {
	t.Parallel()
	s := newTargetProcess(t)
	s.expectOutput(`(?s)vm1 +100 IOPS, 100 MiB/s\n.*HOST\n[1-9][^\n]* 5000 IOPS, 1 GiB/s +hog\n0 [^\n]* iqn.stranger\n.* vm1 +iscsi +write `, "status", "--interval=200ms")
	s.expectOutput(`(?s)DISK\n[1-9][^\n]* vm1\n.* vm2\n.*HOST\n[1-9][^\n]* hog\n`, "top", "--interval=200ms")
	s.expectOutput(`(?s)"disks": \[\s*\{\s*"name": "vm1",\s*"reads_per_second": [1-9]`, "top", "--interval=200ms", "--sort=throughput", "--json")
	s.expectOutput(`\n3 +hog +iqn.hog `, "session", "list")

	var sessions []api.Session
	s.decode(&sessions, "session", "list")
	if len(sessions) != 3 || sessions[2].Host != "hog" || sessions[2].Writes < 20 || sessions[2].MeanLatency == 0 || sessions[0].Reads != 1 {
		t.Fatalf("the sessions are %+v", sessions)
	}
	id := fmt.Sprint(sessions[2].ID)
	s.run("session", "end", id)
	s.load.Advance(t, 20)
	s.load.Stop(t)
	for status, args := range map[int][]string{1: {"session", "end", id}, 2: {"session", "end", "hog"}} {
		if result := rig.Try(t, rig.Command(t, "iser-target", append(args, "--state-dir", s.state)...)); result.Status != status || !strings.Contains(result.Stderr, "session") {
			t.Errorf("%q gave %+v", args, result)
		}
	}
}

// openTerminal returns the two ends of a new pseudo-terminal.
func openTerminal(t *testing.T, rows uint16) (user, program *os.File) {
	user, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	rig.Check(t, err)
	t.Cleanup(func() { user.Close() })
	rig.Check(t, unix.IoctlSetPointerInt(int(user.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(int(user.Fd()), unix.TIOCGPTN)
	rig.Check(t, err)
	rig.Check(t, unix.IoctlSetWinsize(int(user.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Row: rows, Col: 100}))
	program, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	rig.Check(t, err)
	t.Cleanup(func() { program.Close() })
	return user, program
}

func TestTopFitsATerminalAndRestoresIt(t *testing.T) {
	t.Parallel()
	const rows = 7 // That leaves one for the disks, and one for the hosts.
	s, shown := newTargetProcess(t), new(rig.Output)
	user, terminal := openTerminal(t, rows)
	before, err := unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS)
	rig.Check(t, err)
	top := rig.Command(t, "iser-target", "top", "--interval=100ms", "--state-dir", s.state)
	top.Stdin, top.Stdout, top.Stderr, top.Env = terminal, terminal, terminal, append(top.Env, "TERM=xterm")
	top.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	rig.Check(t, top.Start())
	go func() { _, _ = io.Copy(shown, user) }() // It ends when the terminal is closed.

	busy := regexp.MustCompile(`(?s)\x1b\[H[^\x1b]* disks: 3  hosts: 2 (\x1b\[K|[^\x1b])* vm1(\x1b\[K|[^\x1b])* hog\x1b\[J`)
	rig.Eventually(t, "top has drawn the busy disk and host twice", func() bool { return len(busy.FindAllString(shown.String(), 2)) == 2 })
	if screen := busy.FindString(shown.String()); strings.Count(screen, "\n") != rows-1 {
		t.Errorf("the screen is %q", screen)
	}
	_, err = user.WriteString("q")
	rig.Check(t, err)
	rig.Eventually(t, "top has left the screen", func() bool { return strings.HasSuffix(shown.String(), "\x1b[?1049l") })
	rig.Check(t, top.Wait())
	if after, err := unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS); err != nil || *after != *before {
		t.Errorf("the terminal was %+v, and is %+v, %v", before, after, err)
	}
	s.load.Stop(t)
}

func monitoringFile(t *testing.T, name string) (path, text string) {
	path = filepath.Join(guest.Root(t), name)
	content, err := os.ReadFile(path)
	rig.Check(t, err)
	return path, string(content)
}

func TestMetricsHaveAllThatDashboardAndAlertsName(t *testing.T) {
	t.Parallel()
	s := newTargetProcess(t)
	rig.Eventually(t, "the refused login is counted", func() bool { return strings.Contains(s.scrape(), "login_failures_total") })
	metrics := s.scrape()
	s.load.Stop(t)
	for _, line := range []string{
		`iser_target_host_sessions{host="hog"} 2`, `iser_target_host_limit_iops{host="hog"} 5000`, `iser_target_pool_provisioned_bytes{pool="default"} 2.097152e+06`,
		fmt.Sprintf(`iser_target_commands_total{disk="vm2",operation="read",target=%q,transport="iscsi"} 1`, rig.TargetName),
	} {
		if !strings.Contains(metrics, "\n"+line+"\n") {
			t.Errorf("the metrics lack %s", line)
		}
	}
	if strings.Contains(metrics, "stranger") {
		t.Error("a name from the wire has become a label")
	}
	for _, file := range []string{"packaging/monitoring/alerts.yml", "packaging/monitoring/dashboard.json"} {
		_, text := monitoringFile(t, file)
		for _, name := range regexp.MustCompile(`iser_target_\w+`).FindAllString(text, -1) {
			if !strings.Contains(metrics, "\n"+name+"{") && !strings.Contains(metrics, "\n"+name+" ") {
				t.Errorf("%s names %s, which the server lacks", file, name)
			}
		}
	}

	ours := regexp.MustCompile(`(?m)^(# \w+ )?iser_target_.*\n`).FindAllString(metrics, -1)
	lint := rig.Command(t, "promtool", "check", "metrics")
	lint.Stdin = strings.NewReader(strings.Join(ours, ""))
	if result := rig.Try(t, lint); result.Status != 0 {
		t.Errorf("promtool: %s%s", result.Stdout, result.Stderr)
	}
}

func TestPromtoolAcceptsAlertsAndDashboard(t *testing.T) {
	t.Parallel()
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	_, text := monitoringFile(t, "packaging/monitoring/dashboard.json")
	rig.Check(t, json.Unmarshal([]byte(text), &dashboard))
	// The dashboard's queries become recording rules, with values for Grafana's variables.
	queries, variables := "groups:\n- name: dashboard\n  rules:\n", strings.NewReplacer("$__rate_interval", "1m", "$instance", ".*")
	for i, panel := range dashboard.Panels {
		for j, query := range panel.Targets {
			queries += fmt.Sprintf("  - {record: panel%d_%d, expr: %q}\n", i, j, variables.Replace(query.Expr))
		}
	}
	file := filepath.Join(t.TempDir(), "dashboard.yml")
	rig.Check(t, os.WriteFile(file, []byte(queries), 0o600))
	alerts, _ := monitoringFile(t, "packaging/monitoring/alerts.yml")
	if output := rig.Run(t, "promtool", "check", "rules", alerts, file); strings.Contains(output, " 0 rules") {
		t.Error(output)
	}
	rig.Run(t, "promtool", "test", "rules", "testdata/alerts_test.yml")
}
