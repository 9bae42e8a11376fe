package selftest

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
)

const (
	targetName    = "iqn.2026-01.io.github.goiser:self-test"
	initiatorName = "iqn.2026-01.io.github.goiser:self-test-initiator"

	maxLogLines = 8
)

// session is a target with a disk in memory, and an initiator that has logged in to it.
type session struct {
	provider *privateProvider
	disk     *backend.Memory
	queue    *initiator.Queue
}

// withSession calls use with a new session, whose disk and buffers each have size bytes, and then ends
// the session. The warnings of both ends go into the step's log.
func (s setup) withSession(ctx context.Context, size int, step *Step, use func(*session) error) (err error) {
	encoder := zapcore.NewConsoleEncoder(zapcore.EncoderConfig{NameKey: "end", MessageKey: "message", ConsoleSeparator: ": "})
	log := zap.New(zapcore.NewCore(encoder, zapcore.Lock(zapcore.AddSync(stepLog{step})), zap.WarnLevel))

	disk, err := backend.NewMemory(int64(size))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, disk.Close()) }()

	provider := newPrivateProvider(s.provider)
	server, err := target.Start(target.Config{
		Portals: []target.Portal{{Address: netip.AddrPortFrom(s.address, 0).String(), Transports: []target.Transport{target.ISER}, Provider: provider}},
		Targets: []target.Target{{Name: targetName, Disks: []target.Disk{{Backend: disk}}, Access: []target.Rule{{Initiator: initiatorName}}}},
		Logger:  log.Named("target"),
	})
	if err != nil {
		return fmt.Errorf("start the target: %w", err)
	}
	defer func() { err = errors.Join(err, server.Close()) }()

	queue, err := initiator.OpenQueue(ctx, server.URLs()[0], size, initiator.Options{
		InitiatorName: initiatorName, Provider: provider, Registration: s.strategy, Logger: log.Named("initiator"),
		LoginTimeout: waitTimeout, FailAfter: waitTimeout, PingInterval: waitTimeout / 2, CommandTimeout: waitTimeout / 2,
	})
	if err != nil {
		return fmt.Errorf("log in: %w", err)
	}
	defer func() { err = errors.Join(err, queue.Close()) }()
	return use(&session{provider, disk, queue})
}

// undisturbed fails if the initiator has had to recover, which hides a fault from its caller.
func (s *session) undisturbed() error {
	if stats := s.queue.Stats(); stats.Reconnects+stats.Timeouts > 0 {
		return fmt.Errorf("the connection broke %d times, and %d commands timed out", stats.Reconnects, stats.Timeouts)
	}
	return nil
}

// stepLog adds each line that a logger writes to a step.
type stepLog struct{ step *Step }

func (l stepLog) Write(line []byte) (int, error) {
	if len(l.step.Log) < maxLogLines {
		l.step.Log = append(l.step.Log, strings.TrimSpace(string(line)))
	}
	return len(line), nil
}
