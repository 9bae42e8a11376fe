package socket_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/socket/sockettest"
)

// Every way to send and to receive is mixed, through a socket that is mostly full.
func TestBytesArriveInOrder(t *testing.T) {
	out, in := sockettest.Pair(t)
	must := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	must(unix.SetsockoptInt(out.FD(), unix.SOL_SOCKET, unix.SO_SNDBUF, 128<<10))
	source := rand.NewChaCha8([32]byte{})
	random := rand.New(source)
	want, got := make([]byte, 8<<20), make([]byte, 8<<20)
	_, _ = source.Read(want)
	lent := bytes.Clone(want)
	for queued, received := 0, 0; received < len(want); {
		n := random.IntN(1 << random.IntN(18))
		piece := lent[queued:min(queued+n, len(lent))]
		switch random.IntN(8) {
		case 0:
			queued += copy(out.Append(len(piece)), piece)
		case 1, 2:
			out.Lend(piece)
			queued += len(piece)
		case 3:
			must(out.Flush())
			clear(lent[:out.Sent()][max(int(out.Sent())-n, 0):])
		case 4:
			in.Expect(n)
			_, err := in.Fill()
			must(err)
			n = copy(got[received:], in.Peek()[:min(n, len(in.Peek()))])
			in.Consume(n)
			received += n
		case 5:
			n, err := in.ReadInto(got[received:min(received+n, len(got))])
			must(err)
			received += n
		case 6:
			in.Trim()
			out.Trim()
		case 7:
			if n%16 == 1 {
				out.ReturnLoans()
				clear(lent[out.Sent():queued])
			}
		}
	}
	if !bytes.Equal(got, want) || int(out.Sent()) != len(want) || out.Queued() != out.Sent() {
		t.Errorf("the stream was changed; %d of %d bytes are sent", out.Sent(), out.Queued())
	}

	must(unix.Shutdown(out.FD(), unix.SHUT_WR))
	var err error
	for err == nil {
		_, err = in.Fill()
	}
	out.Append(1)
	if !errors.Is(err, io.EOF) || !errors.Is(out.Flush(), unix.EPIPE) {
		t.Errorf("at the end of input got %v, or a write succeeded", err)
	}
}

func TestLocalConnectionsAreNotPaced(t *testing.T) {
	conn, _ := sockettest.Pair(t)
	if control, err := unix.GetsockoptString(conn.FD(), unix.IPPROTO_TCP, unix.TCP_CONGESTION); control != "reno" {
		t.Errorf("congestion control is %q, %v", control, err)
	}
}
