package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/initiator/blockdev"
	"github.com/goiser/goiser/internal/cli"
)

// attachServer is the process behind a device.
type attachServer struct {
	*attachment
	device *blockdev.Device
	logger *zap.Logger

	// ending is held from the start of a detach until it is answered, so that the process outlasts it.
	ending sync.RWMutex
	close  func() error
}

// serveAttachment serves a locked attachment until it is detached. It calls ready once it works.
func serveAttachment(ctx context.Context, a *attachment, order attachOrder, ready func(attachReply)) (err error) {
	defer a.lock.Close()
	s := &attachServer{attachment: a}
	defer func() {
		if s.device == nil {
			a.forgetIfNew()
		}
	}()
	if s.logger, err = cli.NewLogger(order.LogLevel); err != nil {
		return err
	}
	guardMemory(s.logger)
	control, err := a.listen()
	if err != nil {
		return err
	}
	defer control.Close()
	var metrics net.Listener
	if order.Metrics != "" {
		if metrics, err = net.Listen("tcp", order.Metrics); err != nil {
			return fmt.Errorf("--metrics: %w; each attachment needs an address of its own", err)
		}
		defer metrics.Close()
	}
	if err := s.attach(ctx, order); err != nil {
		return err
	}

	go s.accept(ctx, control)
	if metrics != nil {
		s.startMetrics(metrics)
	}
	how := "is attached with "
	if s.device.Resumed() {
		how = "is resumed with "
	}
	ready(attachReply{Status: s.status(), Message: how + string(s.device.Frontend())})
	s.wait(ctx)
	s.ending.Lock()
	if err = s.close(); errors.Is(err, blockdev.ErrNotFlushed) {
		s.logger.Warn("detached", zap.Error(err))
		return nil
	}
	return err
}

func (s *attachServer) attach(ctx context.Context, order attachOrder) error {
	order.Options.Logger, order.Options.RenewCHAP = s.logger, order.CHAPFiles.renewer()
	_ = (*isid)(&order.Options.ISID).Set(s.ISID) // The record has been validated.
	device, err := blockdev.Attach(ctx, order.URLs[0], blockdev.Options{
		Label: s.Label, Frontend: order.Frontend, ReadOnly: order.ReadOnly, Queues: order.Queues, Initiator: order.Options,
		Verify: func(info initiator.Info) error {
			if !s.sameDisk(diskOf(info)) {
				return fmt.Errorf("%w: it changed between two logins; attach again", initiator.ErrIdentityChanged)
			}
			return nil
		},
	})
	if err != nil {
		return err
	}
	if err := s.makeLink(device.Path()); err != nil {
		return errors.Join(err, device.Detach(false), device.Close())
	}
	s.device = device
	s.close = sync.OnceValue(func() error {
		s.removeLink(device.Path())
		return device.Close()
	})
	s.logger.Info("serving", zap.String("device", device.Path()), zap.String("frontend", string(device.Frontend())),
		zap.Bool("resumed", device.Resumed()))
	return nil
}

// wait returns when the device has gone. A signal detaches it, but never from under its users.
func (s *attachServer) wait(ctx context.Context) {
	var retry <-chan time.Time
	for signal := ctx.Done(); ; signal = nil {
		select {
		case <-s.device.Done():
			return
		case <-signal:
		case <-retry:
		}
		err := s.device.Detach(false)
		if err == nil {
			return
		}
		if retry == nil {
			s.logger.Warn("told to stop; serving on until the device is free", zap.Error(err))
			retry = time.Tick(time.Second)
		}
	}
}

func (s *attachServer) accept(ctx context.Context, control net.Listener) {
	for {
		conn, err := control.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(100 * time.Millisecond) // Out of descriptors or memory, for now.
			continue
		}
		go s.answer(context.WithoutCancel(ctx), conn)
	}
}

func (s *attachServer) answer(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	var request attachRequest
	var reply attachReply
	decoder := json.NewDecoder(conn)
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&request)
	switch {
	case err != nil:
		err = fmt.Errorf("the server is from an older version, and must be restarted for this: %w", err)
	case request.Detach:
		s.ending.RLock()
		defer s.ending.RUnlock()
		if err = s.device.Detach(request.Force); err == nil {
			if trouble := s.close(); trouble != nil {
				reply.Message = trouble.Error()
			}
		}
	case request.Reservation != nil:
		reply.Reservations, err = s.reservation(ctx, *request.Reservation, request.Patience)
	default:
		select {
		case <-s.device.Done():
			return
		default:
			reply.Status = s.status()
		}
	}
	if err != nil {
		reply.Error = err.Error()
	}
	_ = json.NewEncoder(conn).Encode(reply)
}

func (s *attachServer) status() attachStatus {
	status := s.statusOf(s.device.Path(), s.device.Frontend(), attachServing)
	queues := s.device.Queues()
	info := queues[0].Info()
	status.PID, status.Queues, status.Paths = os.Getpid(), len(queues), nil
	status.Size, status.DiskSize = s.device.Size(), info.Size
	status.ReadOnly, status.DiskReadOnly = s.device.ReadOnly(), info.ReadOnly
	for _, q := range queues {
		status.Paths = append(status.Paths, q.Paths()...)
	}
	if status.Size != status.DiskSize {
		status.Advice = fmt.Sprintf("the disk now has %s; detach and attach again to follow it", cli.Size(info.Size))
	}
	return status
}
