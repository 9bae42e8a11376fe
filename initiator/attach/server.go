package attach

import (
	"cmp"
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
	"github.com/goiser/goiser/internal/bytesize"
	"github.com/goiser/goiser/internal/iscsi"
)

// server is the process behind a device.
type server struct {
	*Attachment
	device *blockdev.Device
	logger *zap.Logger

	// A detach takes ending for reading until it has sent its answer, and serve takes it for writing before it
	// returns. So the process does not exit before that answer has gone.
	ending sync.RWMutex
	close  func() error
}

// serve serves a locked attachment until it is detached. It calls ready once the device works.
func (a *Attachment) serve(ctx context.Context, r Request, ready func(Result)) (err error) {
	defer a.lock.Close()
	s := &server{Attachment: a, logger: cmp.Or(r.Initiator.Logger, zap.NewNop())}
	defer func() {
		if s.device == nil {
			a.forgetIfNew()
		}
	}()
	guardMemory(s.logger)
	control, err := a.listen()
	if err != nil {
		return err
	}
	defer control.Close()
	var metrics net.Listener
	if r.Metrics != "" {
		if metrics, err = net.Listen("tcp", r.Metrics); err != nil {
			return fmt.Errorf("cannot serve metrics: %w; each attachment needs an address of its own", err)
		}
		defer metrics.Close()
	}
	if err := s.attach(ctx, r); err != nil {
		return err
	}

	go s.accept(ctx, control)
	if metrics != nil {
		s.startMetrics(metrics)
	}
	result := Result{Status: s.status(), Outcome: Attached}
	if s.device.Resumed() {
		result.Outcome = Resumed
	}
	ready(result)
	s.wait(ctx)
	s.ending.Lock()
	err = s.close()
	if errors.Is(err, blockdev.ErrNotFlushed) {
		s.logger.Warn("detached", zap.Error(err))
		return nil
	}
	return err
}

func (s *server) attach(ctx context.Context, r Request) error {
	r.Initiator.ISID, _ = iscsi.ParseISID(s.record.ISID) // The record has been validated.
	device, err := blockdev.Attach(ctx, r.URLs[0], blockdev.Options{
		Label: s.record.Label, Frontend: r.Frontend, ReadOnly: r.ReadOnly, Queues: r.Queues, Initiator: r.Initiator,
		Verify: func(info initiator.Info) error {
			if !s.record.sameDisk(diskOf(info)) {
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

// wait returns when the device has gone. When ctx ends it detaches the device, as soon as nothing uses it.
func (s *server) wait(ctx context.Context) {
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

func (s *server) accept(ctx context.Context, control net.Listener) {
	for {
		conn, err := control.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(100 * time.Millisecond) // Out of descriptors or memory, for now.
			continue
		}
		go s.respond(context.WithoutCancel(ctx), conn)
	}
}

func (s *server) respond(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	var request query
	var reply answer
	decoder := json.NewDecoder(conn)
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&request)
	switch {
	case err != nil:
		err = fmt.Errorf("the server is from an older version, and must be restarted for this: %w", err)
	case request.Detach:
		s.ending.RLock()
		defer s.ending.RUnlock()
		err = s.device.Detach(request.Force)
		if err == nil {
			if closeErr := s.close(); closeErr != nil {
				reply.Message = closeErr.Error()
			}
		}
	case request.Reservation != nil:
		reply.Reservations, err = s.reservation(ctx, *request.Reservation, request.Timeout)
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

func (s *server) status() Status {
	status := s.statusOf(s.device.Path(), s.device.Frontend(), Serving)
	queues := s.device.Queues()
	info := queues[0].Info()
	status.PID, status.Queues, status.Paths = os.Getpid(), len(queues), nil
	status.Size, status.DiskSize = s.device.Size(), info.Size
	status.ReadOnly, status.DiskReadOnly = s.device.ReadOnly(), info.ReadOnly
	for _, q := range queues {
		status.Paths = append(status.Paths, q.Paths()...)
	}
	if status.Size != status.DiskSize {
		status.Advice = fmt.Sprintf("the disk now has %s; detach and attach again to follow it", bytesize.Exact(info.Size))
	}
	return status
}
