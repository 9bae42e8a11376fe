package misbehave

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/test/internal/rig"
	"github.com/goiser/goiser/verbs"
	"github.com/goiser/goiser/verbs/iwarp"
)

const (
	iserHeaderSize = 28
	messageSize    = 16 << 10
	receives       = 160
	mostPosts      = 1 << 12
)

// iserConn carries a rig.Peer on iSER: each Write is one PDU, and Read gives PDUs as TCP would. Every
// command offers data, which the target reaches only while Read waits.
type iserConn struct {
	net.Conn   // Nil: a peer needs only the methods here.
	data       []byte
	offer      verbs.Remote // What commands offer; the zero key is none.
	transcript *bytes.Buffer

	t        testing.TB
	endpoint verbs.Endpoint
	domain   verbs.Domain
	qp       verbs.QueuePair
	region   verbs.Region
	inboxes  []byte
	input    bytes.Buffer
	deadline time.Time
}

func dialISER(t testing.TB, address string) *iserConn {
	c := &iserConn{t: t, transcript: new(bytes.Buffer)}
	var err error
	c.endpoint, err = iwarp.New(iwarp.Options{}).Resolve(t.Context(), netip.MustParseAddrPort(address))
	rig.Check(t, err)
	t.Cleanup(func() { c.Close() })
	c.domain, err = c.endpoint.Device().NewDomain()
	rig.Check(t, err)
	c.qp, err = c.endpoint.NewQueuePair(c.domain, verbs.QueueConfig{Sends: mostPosts, Receives: receives, Prepared: mostPosts})
	rig.Check(t, err)
	memory := make([]byte, receives*messageSize+2*transfer)
	c.region = c.register(memory)
	c.inboxes, c.data = memory[:receives*messageSize], memory[receives*messageSize:]
	c.offer = verbs.Remote{Key: c.region.RemoteKey(), Address: verbs.Address(c.data)}
	for id := range uint64(receives) {
		c.receive(id)
	}
	rig.Check(t, c.endpoint.Establish(t.Context(), verbs.Offer{PrivateData: []byte{0xc0, 0, 0, 0}, ReadsIn: 16, ReadsOut: 1}))
	return c
}

func (c *iserConn) register(memory []byte) verbs.Region {
	region, err := c.domain.Register(memory, verbs.LocalWrite|verbs.RemoteRead|verbs.RemoteWrite)
	rig.Check(c.t, err)
	return region
}

func (c *iserConn) receive(id uint64) {
	inbox := verbs.Span{Bytes: c.inboxes[id*messageSize:][:messageSize], Key: c.region.LocalKey()}
	rig.Check(c.t, c.qp.Post([]verbs.Receive{{ID: id, To: inbox}}, nil))
}

func (c *iserConn) post(request verbs.Request) {
	chain, err := c.qp.Prepare(request)
	rig.Check(c.t, err)
	rig.Check(c.t, c.qp.Post(nil, []verbs.Chain{chain}))
}

func (c *iserConn) span(content []byte) verbs.Span {
	return verbs.Span{Bytes: content, Key: c.register(content).LocalKey()}
}

// frame puts an iSER header before a PDU.
func (c *iserConn) frame(pdu []byte) []byte {
	const control, bothKeys = 0x10, 0x0c
	message := []byte{control, 0, 0, 0}
	for range 2 {
		message = binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint32(message, uint32(c.offer.Key)), c.offer.Address)
	}
	if c.offer.Key != 0 {
		message[0] |= bothKeys
	}
	return append(message, pdu...)
}

func (c *iserConn) Write(pdu []byte) (int, error) {
	c.post(&verbs.Send{Head: c.span(c.frame(pdu))})
	return len(pdu), nil
}

func (c *iserConn) Read(p []byte) (int, error) {
	for c.input.Len() == 0 {
		wakeup, err := c.qp.Arm()
		rig.Check(c.t, err)
		batch, err := c.qp.Poll()
		if err != nil {
			return 0, errors.Join(io.EOF, err)
		}
		for _, completion := range batch {
			pdu := c.inboxes[completion.ID*messageSize:][iserHeaderSize:completion.Length]
			c.transcript.Write(pdu)
			c.input.Write(pdu)
			c.input.Write(make([]byte, -(len(pdu)-iscsi.HeaderSize)&3))
			c.receive(completion.ID)
		}
		if time.Now().After(c.deadline) {
			return 0, os.ErrDeadlineExceeded
		}
		if watch := (unix.PollFd{Fd: int32(wakeup.FD), Events: unix.POLLIN}); len(batch) == 0 {
			if wakeup.Writable {
				watch.Events |= unix.POLLOUT
			}
			_, _ = unix.Poll([]unix.PollFd{watch}, 5) // Waking early is harmless.
		}
	}
	return c.input.Read(p)
}

func (c *iserConn) SetReadDeadline(deadline time.Time) error {
	c.deadline = deadline
	return nil
}

func (c *iserConn) Close() error { return c.endpoint.Close() }
