package guides

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

// scriptTimeout bounds one block of commands.
const scriptTimeout = 2 * time.Minute

// A site is the machines on which a test follows guides.
type site struct {
	t        *testing.T
	dir      string
	machines map[string]*machine
}

// A machine is a shell in namespaces of its own. It keeps its variables and jobs between scripts.
type machine struct {
	t         *testing.T
	name, dir string
	pid       int
	stdin     io.Writer
	finished  chan struct{} // It gets a value after each script, and is closed when the shell exits.
	scripts   int
}

func newSite(t *testing.T) *site {
	guest.NeedRoot(t)
	return &site{t: t, dir: rig.MemoryDir(t), machines: make(map[string]*machine)}
}

// newNetwork returns a site with a server at 192.0.2.1, and hosts at the addresses after that.
func newNetwork(t *testing.T, hosts ...string) *site {
	s := newSite(t)
	server := s.add("server")
	server.run("ip link add name eth0 up type bridge; ip address add 192.0.2.1/24 dev eth0")
	for i, name := range hosts {
		host := s.add(name)
		s.connect(server, name, host, "eth0")
		server.run("ip link set " + name + " master eth0")
		host.run(fmt.Sprintf("ip address add 192.0.2.%d/24 dev eth0", i+2))
	}
	return s
}

// add starts a machine that has its own network and processes.
func (s *site) add(name string) *machine {
	return s.start(name, "--net", "--pid", "--kill-child", "--mount-proc")
}

// addOnGuestNetwork starts a machine that shares the guest's network and processes. Soft-RoCE and
// iscsid work only in the first network namespace.
func (s *site) addOnGuestNetwork(name string) *machine {
	guest.Inside(s.t)
	return s.start(name, "--mount")
}

func (s *site) start(name string, namespaces ...string) *machine {
	t := s.t
	cmd := rig.Command(t, "unshare", append(namespaces, "bash")...)
	cmd.Env = append(cmd.Env, "SITE="+s.dir, "MACHINE="+name, "ROOT="+guest.Root(t), "PROGRAMS="+rig.Programs(t))
	stdin, err := cmd.StdinPipe()
	rig.Check(t, err)
	stdout, err := cmd.StdoutPipe()
	rig.Check(t, err)
	rig.Check(t, cmd.Start())
	m := &machine{t: t, name: name, dir: s.dir, pid: cmd.Process.Pid, stdin: stdin, finished: make(chan struct{}, 1)}
	go func() {
		defer close(m.finished)
		for lines := bufio.NewScanner(stdout); lines.Scan(); {
			m.finished <- struct{}{}
		}
	}()
	t.Cleanup(func() {
		stdin.Close()
		defer time.AfterFunc(scriptTimeout, func() { _ = cmd.Process.Kill() }).Stop()
		_ = cmd.Wait() // A script that failed has been reported already.
	})
	s.machines[name] = m
	m.run(`. "$ROOT/test/guides/machine.sh"`)
	return m
}

// connect joins two machines with a cable, and names the interface at each end.
func (s *site) connect(a *machine, aInterface string, b *machine, bInterface string) {
	rig.Run(s.t, "ip", "link", "add", "name", aInterface, "netns", fmt.Sprint(a.pid),
		"type", "veth", "peer", "name", bInterface, "netns", fmt.Sprint(b.pid))
	a.run("ip link set " + aInterface + " up")
	b.run("ip link set " + bInterface + " up")
}

// run fails the test if any command of the script fails. It returns a function that reads what the
// script has printed so far, since a background job may print more.
func (m *machine) run(script string) (output func() string) {
	m.t.Helper()
	m.scripts++
	file := filepath.Join(m.dir, fmt.Sprint(m.name, ".", m.scripts))
	rig.Check(m.t, os.WriteFile(file, []byte(script), 0o600))
	output = func() string {
		text, _ := os.ReadFile(file + ".out") // There is no file if the shell had exited.
		return string(text)
	}
	start := time.Now()
	_, err := fmt.Fprintf(m.stdin, ". %[1]q </dev/null &>%[1]q.out; echo\n", file)
	rig.Check(m.t, err)
	select {
	case _, ok := <-m.finished:
		if !ok {
			m.t.Fatalf("a command failed on %s:\n%s\n%s", m.name, script, output())
		}
	case <-time.After(scriptTimeout):
		m.t.Fatalf("a command timed out on %s:\n%s\n%s", m.name, script, output())
	}
	m.t.Logf("%s, in %.1f s:\n%s\n%s", m.name, time.Since(start).Seconds(), script, output())
	return output
}
