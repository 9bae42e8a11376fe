package bench

import (
	"cmp"
	"encoding/binary"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/socket"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	floorBlock = 4096
	floorReply = iscsi.HeaderSize + floorBlock
	floorDepth = 32
	// Answering half of the requests at a time lets the two ends overlap.
	floorBatch = floorDepth / 2
)

// floor measures the least that any target must spend on system calls: 4k random reads at depth 32, with no
// protocol. Each end has a thread that never sleeps.
func floor(b *testing.B, path string) result {
	b.Helper()
	file, err := os.Open(path)
	rig.Check(b, err)
	defer file.Close()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	rig.Check(b, err)
	defer listener.Close()
	client, err := net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	rig.Check(b, err)
	server, err := listener.AcceptTCP()
	rig.Check(b, err)

	answered := make(chan error, 1)
	go func() { answered <- withDescriptor(server, func(fd int) error { return answer(fd, int(file.Fd())) }) }()
	var iops float64
	err = withDescriptor(client, func(fd int) (err error) {
		iops, err = ask(fd)
		return err
	})
	rig.Check(b, cmp.Or(err, <-answered))
	return result{iops: iops, cpu: 1e6 / iops}
}

// withDescriptor lends out a socket that the netpoller no longer watches, and then closes it.
func withDescriptor(conn *net.TCPConn, use func(fd int) error) error {
	polled, err := socket.Adopt(conn)
	if err != nil {
		return err
	}
	defer polled.Close()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return use(polled.FD())
}

// spin repeats a read or write until it does not have to wait.
func spin(call func(int, []byte) (int, error), fd int, data []byte) (int, error) {
	for {
		if n, err := call(fd, data); err != unix.EAGAIN { //nolint:errorlint // A bare errno.
			return n, err
		}
	}
}

func writeAll(fd int, data []byte) (err error) {
	for n := 0; len(data) > 0 && err == nil; data = data[max(n, 0):] {
		n, err = spin(unix.Write, fd, data)
	}
	return err
}

func answer(fd, file int) error {
	requests, replies := make([]byte, floorBatch*iscsi.HeaderSize), make([]byte, floorBatch*floorReply)
	for have := 0; ; {
		n, err := spin(unix.Read, fd, requests[have:])
		if n <= 0 {
			return err
		}
		have += n
		count := have / iscsi.HeaderSize
		for i := range count {
			offset := int64(binary.BigEndian.Uint64(requests[i*iscsi.HeaderSize:]))
			if _, err := unix.Pread(file, replies[i*floorReply+iscsi.HeaderSize:][:floorBlock], offset); err != nil {
				return err
			}
		}
		if err := writeAll(fd, replies[:count*floorReply]); err != nil {
			return err
		}
		have = copy(requests, requests[count*iscsi.HeaderSize:have])
	}
}

func ask(fd int) (iops float64, err error) {
	requests, replies := make([]byte, floorDepth*iscsi.HeaderSize), make([]byte, floorDepth*floorReply)
	start := time.Now()
	var asked, received int
	for running := true; running || received < asked*floorReply; running = time.Since(start) < *runTime {
		if count := floorDepth - (asked - received/floorReply); running {
			for i := range count {
				binary.BigEndian.PutUint64(requests[i*iscsi.HeaderSize:], rand.Uint64N(imageSize/floorBlock)*floorBlock)
			}
			if err := writeAll(fd, requests[:count*iscsi.HeaderSize]); err != nil {
				return 0, err
			}
			asked += count
		}
		n, err := spin(unix.Read, fd, replies)
		if n <= 0 {
			return 0, cmp.Or(err, net.ErrClosed)
		}
		received += n
	}
	return float64(asked) / time.Since(start).Seconds(), nil
}

func BenchmarkFloor(b *testing.B) {
	path := image(b)
	b.ReportMetric(median(func(int) float64 { return floor(b, path).iops }), "IOPS")
	b.ReportMetric(0, "ns/op")
}
