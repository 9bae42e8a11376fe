package attach

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
)

// The descriptors that a server inherits from Start.
const (
	lockFD  = 3
	replyFD = 4
)

// startRequest goes to the server on standard input, which keeps secrets out of its arguments.
type startRequest struct {
	StoreDir string
	Request
}

// startReply is the server's one message to Start.
type startReply struct {
	Result Result
	Error  string
}

// Start attaches a disk, and returns once its device works. A new process serves the device, and
// outlives the caller. That process is the running program, with args and then the attachment's name
// as its arguments, and it must call [ServeStarted]. Its standard error is the file "log" in the
// attachment's folder.
//
// If the disk is attached already, Start returns that device. If its server has died, a ublk device is
// resumed, and a loop device is replaced unless it is in use.
func (s Store) Start(ctx context.Context, r Request, args ...string) (Result, error) {
	if err := r.complete(); err != nil {
		return Result{}, err
	}
	if r.Initiator.Provider != nil {
		return Result{}, errors.New("a verbs provider cannot be passed to another process; use Serve")
	}
	a, status, err := s.claim(ctx, r)
	switch {
	case err != nil:
		return Result{}, err
	case a == nil:
		return Result{status, AlreadyAttached}, nil
	}
	defer a.lock.Close()
	result, err := a.start(ctx, r, args)
	if err != nil {
		a.forgetIfNew()
	}
	return result, err
}

// start hands a locked attachment to a new process, and waits for its reply.
func (a *Attachment) start(ctx context.Context, r Request, args []string) (Result, error) {
	r.Name, r.Initiator.Logger = a.name, nil
	text, err := json.Marshal(startRequest{filepath.Dir(a.dir), r})
	if err != nil {
		return Result{}, err
	}
	program, err := os.Executable()
	if err != nil {
		return Result{}, err
	}
	_ = os.Rename(a.logPath(), a.logPath()+".1") // It may tell why the last server died.
	log, err := os.OpenFile(a.logPath(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return Result{}, err
	}
	defer log.Close()
	replies, replyEnd, err := os.Pipe()
	if err != nil {
		return Result{}, err
	}
	defer replies.Close()

	cmd := exec.Command(program, slices.Concat(args, []string{a.name})...)
	cmd.Dir, cmd.Stdin, cmd.Stderr, cmd.ExtraFiles = "/", bytes.NewReader(text), log, []*os.File{a.lock, replyEnd}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	err = startAsFlusher(cmd)
	_ = replyEnd.Close()
	if err != nil {
		return Result{}, fmt.Errorf("start the server: %w", err)
	}
	wait := sync.OnceValue(cmd.Wait)
	go func() { _ = wait() }() // A caller that lives on must not collect zombies.
	defer context.AfterFunc(ctx, func() { _ = cmd.Process.Signal(syscall.SIGTERM) })()

	var reply startReply
	if json.NewDecoder(replies).Decode(&reply) != nil {
		a.isNew = false // This keeps the log.
		return Result{}, fmt.Errorf("the server ended while starting (%w); see %s", wait(), a.logPath())
	}
	if reply.Error != "" {
		_ = wait() // The reply has the cause.
		return Result{}, errors.New(reply.Error)
	}
	return reply.Result, nil
}

// startAsFlusher starts a program from a thread that has PR_SET_IO_FLUSHER, which the program inherits. The
// thread ends with its goroutine, so no other program that the caller starts gets the flag.
func startAsFlusher(cmd *exec.Cmd) error {
	// The server must not inherit a pipe or a lock that our own parent has left open, because that parent
	// may be waiting for it to close.
	_ = unix.CloseRange(lockFD, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)
	started := make(chan error)
	go func() {
		becomeFlusher()
		started <- cmd.Start()
	}()
	return <-started
}

// ServeStarted is what the process that [Store.Start] has started must call. It serves the device as
// [Store.Serve] does. Logger and RenewCHAP cannot pass between processes, so it calls complete to set them.
func ServeStarted(ctx context.Context, complete func(*initiator.Options)) error {
	var r startRequest
	if err := json.NewDecoder(os.Stdin).Decode(&r); err != nil {
		return fmt.Errorf("this is for attach's own use: %w", err)
	}
	replies := os.NewFile(replyFD, "replies")
	send := func(reply startReply) {
		_ = json.NewEncoder(replies).Encode(reply) // The device works even if Start has gone.
		_ = replies.Close()
	}
	complete(&r.Initiator)
	a, err := Store{r.StoreDir}.load(r.Name)
	if err == nil {
		a.lock = os.NewFile(lockFD, "lock")
		err = a.serve(ctx, r.Request, func(result Result) { send(startReply{Result: result}) })
	}
	if err != nil {
		send(startReply{Error: err.Error()})
	}
	return err
}
