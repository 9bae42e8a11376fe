package main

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
	"syscall"

	"golang.org/x/sys/unix"
)

// The background server gets its order on standard input, which keeps secrets out of its arguments.
const (
	backgroundFlag = "background-server"
	lockFD         = 3
	replyFD        = 4
)

// startInBackground hands a locked attachment to a new process, and waits until its device works.
func startInBackground(ctx context.Context, a *attachment, order attachOrder) (reply attachReply, err error) {
	defer a.lock.Close()
	defer func() {
		if err != nil {
			a.forgetIfNew()
		}
	}()
	order.Name, order.Options.Logger = a.name, nil
	text, err := json.Marshal(order)
	if err != nil {
		return reply, err
	}
	_ = os.Rename(a.logPath(), a.logPath()+".1") // It may tell why the last server died.
	log, err := os.OpenFile(a.logPath(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return reply, err
	}
	defer log.Close()
	replies, replyEnd, err := os.Pipe()
	if err != nil {
		return reply, err
	}
	defer replies.Close()
	program, err := os.Executable()
	if err != nil {
		return reply, err
	}

	cmd := exec.Command(program, "attach", "--"+backgroundFlag, a.name)
	cmd.Dir, cmd.Env = "/", append(os.Environ(), "STATE_DIRECTORY="+filepath.Dir(attachmentsDir()))
	cmd.Stdin, cmd.Stderr, cmd.ExtraFiles = bytes.NewReader(text), log, []*os.File{a.lock, replyEnd}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	// The caller may be waiting for a pipe or a lock that it let us inherit.
	_ = unix.CloseRange(lockFD, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)
	becomeFlusher()
	err = cmd.Start()
	_ = replyEnd.Close()
	if err != nil {
		return reply, fmt.Errorf("start the server: %w", err)
	}
	defer context.AfterFunc(ctx, func() { _ = cmd.Process.Signal(syscall.SIGTERM) })()

	if json.NewDecoder(replies).Decode(&reply) != nil {
		a.isNew = false // Keeps the log.
		return reply, fmt.Errorf("the server ended while starting (%w); see %s", cmd.Wait(), a.logPath())
	}
	if reply.Error != "" {
		_ = cmd.Wait()
		return reply, errors.New(reply.Error)
	}
	return reply, nil
}

func serveInBackground(ctx context.Context) error {
	var order attachOrder
	if err := json.NewDecoder(os.Stdin).Decode(&order); err != nil {
		return fmt.Errorf("--%s is for attach's own use: %w", backgroundFlag, err)
	}
	replies := os.NewFile(replyFD, "replies")
	answer := func(reply attachReply) {
		_ = json.NewEncoder(replies).Encode(reply) // The device works, whoever listens.
		_ = replies.Close()
	}
	a, err := loadAttachment(order.Name)
	if err == nil {
		a.lock = os.NewFile(lockFD, "lock")
		err = serveAttachment(ctx, a, order, answer)
	}
	if err != nil {
		answer(attachReply{Error: err.Error()})
	}
	return err
}
