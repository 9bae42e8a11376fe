package node

import (
	"context"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/goiser/goiser/initiator/attach"
)

const resumeInterval = time.Second

// KeepDevices resumes each ublk device whose server has died, until ctx ends. The servers die with
// the pod, so this is how I/O goes on after a restart.
func (n *Node) KeepDevices(ctx context.Context) {
	var resuming sync.Map // The names of the devices that have a goroutine.
	var running sync.WaitGroup
	defer running.Wait()
	for ctx.Err() == nil {
		devices, _ := n.attachments.List(ctx) // A record that cannot be read fails its volume's calls.
		for _, device := range devices {
			if device.State != attach.Orphan || isLost(device) {
				continue
			}
			if _, already := resuming.LoadOrStore(device.Name, true); !already {
				running.Go(func() {
					defer resuming.Delete(device.Name)
					n.resume(ctx, device.Name)
				})
			}
		}
		pause(ctx, resumeInterval)
	}
}

// resume tries until the device is served or gone. It logs a failure only when its cause changes.
func (n *Node) resume(ctx context.Context, name string) {
	var logged string
	for start := time.Now(); ctx.Err() == nil; pause(ctx, resumeInterval) {
		err := n.tryToResume(ctx, name, start)
		if err == nil {
			return
		}
		if err.Error() != logged {
			logged = err.Error()
			n.config.Logger.Warn("cannot resume a device, so its I/O waits", zap.String("name", name), zap.Error(err))
		}
	}
}

// tryToResume makes one attempt. If that fails after the volume's failAfter has passed, it removes the device,
// so that the I/O fails as it would with a server. The pods of a fenced node could otherwise never end.
func (n *Node) tryToResume(ctx context.Context, name string, start time.Time) error {
	prefix, key, _ := strings.Cut(name, "-")
	unlock, err := n.devices.Lock(ctx, key)
	if err != nil {
		return err
	}
	defer unlock()
	v, err := n.load(key)
	if err != nil || !v.isStaged() {
		return err
	}
	device, err := n.device(ctx, v, access(prefix))
	if err != nil || device.State != attach.Orphan || isLost(device) {
		return err
	}
	_, failure := n.attachLocked(ctx, v, access(prefix))
	if failure == nil || time.Since(start) < v.FailAfter || ctx.Err() != nil {
		return failure
	}
	n.config.Logger.Error("cannot resume a device within failAfter, so its I/O fails", zap.String("name", name), zap.Error(failure))
	attachment, err := n.attachments.Open(name)
	if err == nil {
		_, err = attachment.Detach(ctx, true)
	}
	return err
}

func pause(ctx context.Context, duration time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(duration):
	}
}
