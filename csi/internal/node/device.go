package node

import (
	"context"
	"errors"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/initiator/attach"
	"github.com/goiser/goiser/initiator/blockdev"
)

// access tells a volume's two possible devices apart. A read-only mount of a device file does not stop
// writes to the device, so a pod that may only read a raw block volume gets a device of its own.
type access string

const (
	readWrite access = "rw"
	readOnly  access = "ro"
)

func (a access) name(key string) string { return string(a) + "-" + key }

// isidRandom is the first byte of an ISID whose other bytes the initiator may choose freely.
const isidRandom = 0x80

// options returns how the node logs in to a volume.
func (n *Node) options(v *record) (initiator.Options, error) {
	chap, mutual, err := n.key.Credentials(v.CHAPUser)
	if err != nil {
		return initiator.Options{}, status.Error(codes.FailedPrecondition, err.Error())
	}
	return initiator.Options{
		InitiatorName: n.key.InitiatorName(), FailAfter: v.FailAfter,
		CHAP: initiator.Credentials(chap), TargetCHAP: initiator.Credentials(mutual),
	}, nil
}

// attach returns a device that is being served, after making or resuming it if need be.
func (n *Node) attach(ctx context.Context, v *record, a access) (attach.Status, error) {
	unlock, err := n.devices.Lock(ctx, v.key)
	if err != nil {
		return attach.Status{}, err
	}
	defer unlock()
	return n.attachLocked(ctx, v, a)
}

func (n *Node) attachLocked(ctx context.Context, v *record, a access) (attach.Status, error) {
	options, err := n.options(v)
	if err != nil {
		return attach.Status{}, err
	}
	url, err := initiator.ParseURL(v.URLs[0])
	if err != nil {
		return attach.Status{}, status.Error(codes.InvalidArgument, err.Error())
	}
	// Derive the ISID from the LUN, which differs for each of the node's volumes. A new device then logs in
	// with the ISID of the volume's last one, even if that one's record has gone. The login ends the writes
	// that the old device left in flight.
	options.ISID = [6]byte{0: isidRandom, 4: byte(url.LUN >> 8), 5: byte(url.LUN)}
	if a == readOnly {
		options.ISID[1] = 1
	}
	request := attach.Request{Name: a.name(v.key), URLs: v.URLs, Frontend: n.config.Frontend, ReadOnly: a == readOnly, Initiator: options}
	result, err := n.attachments.Start(ctx, request, n.config.ServerArgs...)
	if err != nil {
		return attach.Status{}, loginStatus(err)
	}
	if result.Outcome != attach.AlreadyAttached {
		n.config.Logger.Info(string(result.Outcome), zap.String("name", result.Name), zap.String("device", result.Device))
	}
	return result.Status, nil
}

func loginStatus(err error) error {
	switch {
	case errors.Is(err, initiator.ErrAuthentication):
		return status.Errorf(codes.Unauthenticated, "%v; this node's host at the target has been changed or removed, so delete the pod to have the volume published anew", err)
	case errors.Is(err, initiator.ErrNoLUN):
		return status.Errorf(codes.NotFound, "%v; the volume is no longer exported to this node, or its pool is missing: see iser-target disk list", err)
	}
	return status.Errorf(codes.Unavailable, "cannot attach the volume: %v", err)
}

// device describes one of a volume's devices. The status has no Device if there is none.
func (n *Node) device(ctx context.Context, v *record, a access) (attach.Status, error) {
	attachment, err := n.attachments.Open(a.name(v.key))
	if err != nil {
		return attach.Status{}, ignoreMissing(err)
	}
	return attachment.Status(ctx)
}

// isLost reports whether a device has gone, or can never work again.
func isLost(device attach.Status) bool {
	return device.Device == "" || device.State == attach.Orphan && device.Frontend != blockdev.Ublk
}

// detach removes both of a volume's devices, and their records.
func (n *Node) detach(ctx context.Context, v *record) error {
	unlock, err := n.devices.Lock(ctx, v.key)
	if err != nil {
		return err
	}
	defer unlock()
	for _, a := range []access{readOnly, readWrite} {
		if err := n.remove(ctx, a.name(v.key)); err != nil {
			return err
		}
	}
	return nil
}

// remove detaches the attachment of this name, if there is one, and deletes its record.
func (n *Node) remove(ctx context.Context, name string) error {
	attachment, err := n.attachments.Open(name)
	if err != nil {
		return ignoreMissing(err)
	}
	warning, err := attachment.Detach(ctx, false)
	if err != nil {
		return err
	}
	if warning != "" {
		n.config.Logger.Warn("detached", zap.String("warning", warning))
	}
	return attachment.Forget(ctx)
}
