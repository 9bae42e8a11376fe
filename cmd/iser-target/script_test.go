package main

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/goiser/goiser/internal/cli"
)

func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){"iser-target": main})
}

func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Setup: func(env *testscript.Env) error {
			env.Setenv("STATE_DIRECTORY", env.WorkDir+"/state")
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"refused": scriptRefused, "listening": scriptListening, "occupy": scriptOccupy, "sized": scriptSized, "resize": scriptResize,
			"cpenv": scriptCopyExpanded,
		},
	})
}

// refused STATUS PATTERN ARG... runs iser-target, which must end with the status and one matching line.
func scriptRefused(ts *testscript.TestScript, _ bool, args []string) {
	exit, ok := errors.AsType[*exec.ExitError](ts.Exec("iser-target", args[2:]...))
	if !ok || strconv.Itoa(exit.ExitCode()) != args[0] {
		ts.Fatalf("ended with %v, want status %s", exit, args[0])
	}
	if !regexp.MustCompile(`^iser-target: .*`+args[1]+`.*\n$`).MatchString(ts.ReadFile("stderr")) || ts.ReadFile("stdout") != "" {
		ts.Fatalf("the output is not one line that matches %q", args[1])
	}
}

// listening waits until the server answers, and leaves its status as the output.
func scriptListening(ts *testscript.TestScript, _ bool, args []string) {
	deadline := time.Now().Add(time.Minute)
	for ts.Exec("iser-target", append([]string{"status", "--json", "--interval=0"}, args...)...) != nil {
		if time.Now().After(deadline) {
			ts.Fatalf("the server did not start")
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// occupy sets $TAKEN to an address that is in use.
func scriptOccupy(ts *testscript.TestScript, _ bool, _ []string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	ts.Check(err)
	ts.Defer(func() { _ = listener.Close() })
	ts.Setenv("TAKEN", listener.Addr().String())
}

// sized FILE SIZE checks a file's size.
func scriptSized(ts *testscript.TestScript, _ bool, args []string) {
	size, err := cli.ParseSize(args[1])
	ts.Check(err)
	info, err := os.Stat(ts.MkAbs(args[0]))
	ts.Check(err)
	if info.Size() != int64(size) {
		ts.Fatalf("%s has %d bytes", args[0], info.Size())
	}
}

// resize FILE SIZE creates a file, or changes its size.
func scriptResize(ts *testscript.TestScript, _ bool, args []string) {
	size, err := cli.ParseSize(args[1])
	ts.Check(err)
	file, err := os.OpenFile(ts.MkAbs(args[0]), os.O_WRONLY|os.O_CREATE, 0o600)
	ts.Check(err)
	ts.Check(errors.Join(file.Truncate(int64(size)), file.Close()))
}

// cpenv FROM TO copies a file, and expands the variables in it.
func scriptCopyExpanded(ts *testscript.TestScript, _ bool, args []string) {
	ts.Check(os.WriteFile(ts.MkAbs(args[1]), []byte(os.Expand(ts.ReadFile(args[0]), ts.Getenv)), 0o600))
}
