package main

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
	"github.com/goiser/goiser/verbs/ibv"
)

const scriptTarget = "iqn.2026-01.test.lab:disk"

func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){"iser-init": main})
}

// TestScripts runs testdata/each over both transports that need no device, and testdata/once.
func TestScripts(t *testing.T) {
	for name, run := range map[string][2]string{"iscsi": {"each", "iscsi"}, "iser+tcp": {"each", "iser+tcp"}, "once": {"once", "iscsi"}} {
		t.Run(name, func(t *testing.T) {
			testscript.Run(t, testscript.Params{
				Dir: "testdata/" + run[0],
				Setup: func(env *testscript.Env) error {
					env.Setenv("SCHEME", run[1])
					env.Setenv("IQN", scriptTarget)
					env.Setenv("STATE_DIRECTORY", env.WorkDir+"/state")
					env.Setenv("GORACE", "atexit_sleep_ms=0")
					return nil
				},
				Condition: scriptCondition,
				Cmds: map[string]func(*testscript.TestScript, bool, []string){
					"serve": scriptServe, "silent": scriptSilent, "refused": scriptRefused, "random": scriptRandom, "occupies": scriptOccupies,
				},
			})
		})
	}
}

func scriptCondition(name string) (bool, error) {
	_, err := ibv.New(ibv.Options{})
	switch name {
	case "rdma-built":
		return !errors.Is(err, ibv.ErrNotBuilt), nil
	case "rdma-device":
		entries, _ := os.ReadDir("/sys/class/infiniband")
		return len(entries) > 0, nil
	}
	return false, fmt.Errorf("unknown condition %q", name)
}

// refused STATUS PATTERN ARG... runs iser-init, which must end with the status and one matching line.
func scriptRefused(ts *testscript.TestScript, _ bool, args []string) {
	exit, ok := errors.AsType[*exec.ExitError](ts.Exec("iser-init", args[2:]...))
	if !ok || strconv.Itoa(exit.ExitCode()) != args[0] {
		ts.Fatalf("ended with %v, want status %s", exit, args[0])
	}
	if text := ts.ReadFile("stderr"); !regexp.MustCompile(`^iser-init: .*` + args[1] + `.*\n$`).MatchString(text) {
		ts.Fatalf("the message is not one line that matches %q", args[1])
	}
}

// random FILE SIZE writes bytes that depend on the file's name.
func scriptRandom(ts *testscript.TestScript, _ bool, args []string) {
	size, err := cli.ParseSize(args[1])
	ts.Check(err)
	var seed [32]byte
	copy(seed[:], args[0])
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(seed).Read(data)
	ts.Check(os.WriteFile(ts.MkAbs(args[0]), data, 0o600))
}

// occupies FILE SIZE checks that at least so much of a file is allocated.
func scriptOccupies(ts *testscript.TestScript, neg bool, args []string) {
	size, err := cli.ParseSize(args[1])
	ts.Check(err)
	var stat syscall.Stat_t
	ts.Check(syscall.Stat(ts.MkAbs(args[0]), &stat))
	if used := stat.Blocks * 512; (used >= int64(size)) == neg {
		ts.Fatalf("%s occupies %d bytes", args[0], used)
	}
}

// silent sets $SILENT to a portal that never answers, and $CLOSED to one where nothing listens.
func scriptSilent(ts *testscript.TestScript, _ bool, _ []string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	ts.Check(err)
	ts.Defer(func() { _ = listener.Close() })
	ts.Setenv("SILENT", listener.Addr().String())

	// A socket that is bound and does not listen refuses connections, and nobody else can take its port.
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	ts.Check(err)
	ts.Defer(func() { _ = syscall.Close(fd) })
	ts.Check(syscall.Bind(fd, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	address, err := syscall.Getsockname(fd)
	ts.Check(err)
	ts.Setenv("CLOSED", fmt.Sprint("127.0.0.1:", address.(*syscall.SockaddrInet4).Port))
}

// serve [FLAG]... FILE starts a target, and sets $PORTAL to its address and $URL to its disk.
func scriptServe(ts *testscript.TestScript, _ bool, args []string) {
	var disk target.Disk
	var rule target.Rule
	flags := flag.NewFlagSet("serve", flag.ContinueOnError)
	flags.IntVar(&disk.BlockSize, "block", 512, "")
	flags.BoolVar(&disk.ReadOnly, "read-only", false, "")
	flags.StringVar(&rule.Initiator, "allow", "", "")
	chap, tcpOnly, fault := flags.Bool("chap", false, ""), flags.Bool("tcp-only", false, ""), flags.String("fault", "", "")
	ts.Check(flags.Parse(args))

	file, err := backend.OpenFile(ts.MkAbs(flags.Arg(0)), backend.FileOptions{})
	ts.Check(err)
	ts.Defer(func() { _ = file.Close() })
	broken := &faultyDisk{Backend: file, fault: *fault}
	disk.Backend = file
	if *fault != "" {
		disk.Backend = broken
	}
	if *chap {
		rule.CHAP, rule.MutualCHAP = target.Credentials{User: "me", Secret: "my-own-secret"}, target.Credentials{User: "it", Secret: "its-own-secret"}
	}
	portal := target.Portal{Address: "127.0.0.1:0"}
	if *tcpOnly {
		portal.Transports = []target.Transport{target.TCP}
	}
	server, err := target.Start(target.Config{
		Portals:  []target.Portal{portal},
		Targets:  []target.Target{{Name: scriptTarget, Disks: []target.Disk{disk}, Access: []target.Rule{rule}}},
		StateDir: ts.MkAbs(flags.Arg(0) + ".state"),
	})
	ts.Check(err)
	broken.server.Store(server)
	ts.Defer(func() { _ = server.Close() })
	ts.Setenv("PORTAL", server.Addrs()[0].String())
	ts.Setenv("URL", fmt.Sprintf("%s://%s/%s/0", ts.Getenv("SCHEME"), server.Addrs()[0], scriptTarget))
}

// faultyDisk is not thin, and past its first MiB does whatever its fault names.
type faultyDisk struct {
	backend.Backend
	fault  string
	server atomic.Pointer[target.Server]
}

func (f *faultyDisk) applies(fault string, p []byte, off int64) bool {
	return strings.Contains(f.fault, fault) && off+int64(len(p)) > 1<<20
}

func (f *faultyDisk) ReadAt(p []byte, off int64) (int, error) {
	if f.applies("read-error", p, off) {
		return 0, syscall.EIO
	}
	if f.applies("vanish", p, off) {
		if server := f.server.Swap(nil); server != nil {
			go server.Close()
		}
	}
	return f.Backend.ReadAt(p, off)
}

func (f *faultyDisk) WriteAt(p []byte, off int64) (int, error) {
	switch {
	case f.applies("full", p, off):
		return 0, syscall.ENOSPC
	case f.applies("forget", p, off):
		return len(p), nil
	case f.applies("corrupt", p, off):
		p = bytes.Clone(p)
		p[len(p)-1]++
	}
	return f.Backend.WriteAt(p, off)
}

func (f *faultyDisk) Sync() error {
	if strings.Contains(f.fault, "flush-error") {
		return syscall.EIO
	}
	return f.Backend.Sync()
}
