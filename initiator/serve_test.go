package initiator_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/target"
	"github.com/goiser/goiser/target/backend"
)

const (
	targetName  = "iqn.2026-01.test:disk"
	diskSize    = 8 << 20
	testTimeout = 30 * time.Second
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantError also checks that the message is a single line.
func wantError(t testing.TB, err, kind error, mentions string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), mentions) || strings.Contains(err.Error(), "\n") {
		t.Fatalf("got error %v, want one line that is %v and mentions %q", err, kind, mentions)
	}
}

func eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(testTimeout); !condition(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("never happened:", what)
		}
	}
}

func random(seed byte, n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func eachTransport(t *testing.T, test func(t *testing.T, scheme initiator.Transport)) {
	for _, scheme := range []initiator.Transport{initiator.TCP, initiator.ISERTCP} {
		t.Run(string(scheme), func(t *testing.T) { test(t, scheme) })
	}
}

func memory(t testing.TB) *backend.Memory {
	t.Helper()
	m, err := backend.NewMemory(diskSize)
	check(t, err)
	t.Cleanup(func() { m.Close() })
	return m
}

// server is our target, which can be restarted at the same address.
type server struct {
	*target.Server
	config target.Config
}

func oneDisk(disk target.Disk) target.Config {
	return target.Config{Targets: []target.Target{{Name: targetName, Disks: []target.Disk{disk}}}}
}

func serve(t testing.TB, config target.Config) *server {
	t.Helper()
	if config.Portals == nil {
		config.Portals = []target.Portal{{Address: "127.0.0.1:0"}}
	}
	config.StateDir = t.TempDir()
	s := &server{config: config}
	s.start(t)
	s.config.Portals[0].Address = s.Addrs()[0].String()
	t.Cleanup(func() { s.Close() })
	return s
}

func serveMemory(t testing.TB) *server {
	return serve(t, oneDisk(target.Disk{Backend: memory(t)}))
}

func (s *server) start(t testing.TB) {
	t.Helper()
	var err error
	s.Server, err = target.Start(s.config)
	check(t, err)
}

func (s *server) address() string { return s.config.Portals[0].Address }

func (s *server) url(scheme initiator.Transport) string {
	return fmt.Sprintf("%s://%s/%s/%d", scheme, s.address(), targetName, s.config.Targets[0].Disks[0].LUN)
}

func dial(t testing.TB, url string, options initiator.Options) *initiator.Disk {
	t.Helper()
	disk, err := initiator.Dial(t.Context(), url, options)
	check(t, err)
	t.Cleanup(func() { check(t, disk.Close()) })
	return disk
}

func open(t testing.TB, url string, options initiator.Options) *initiator.Queue {
	t.Helper()
	queue, err := initiator.OpenQueue(t.Context(), url, 0, options)
	check(t, err)
	t.Cleanup(func() { check(t, queue.Close()) })
	return queue
}

// run takes requests through a queue, and returns their errors.
func run(t testing.TB, queue *initiator.Queue, requests ...*initiator.Request) (err error) {
	for _, r := range requests {
		queue.Submit(r)
	}
	for left := len(requests); left > 0; {
		finished, waitErr := queue.Wait(t.Context())
		if waitErr != nil {
			return waitErr
		}
		for _, r := range finished {
			left, err = left-1, errors.Join(err, r.Err)
		}
	}
	return err
}

func write(disk *initiator.Disk, data []byte, offset int64) error {
	_, err := disk.WriteAt(data, offset)
	return err
}

func wantBytes(t testing.TB, disk io.ReaderAt, want []byte, offset int64) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := disk.ReadAt(got, offset)
	check(t, err)
	if !bytes.Equal(got, want) {
		t.Fatalf("the %d bytes at %d are wrong", len(want), offset)
	}
}

func roundTrip(t testing.TB, disk *initiator.Disk, seed byte) {
	t.Helper()
	data := random(seed, 40<<10)
	check(t, write(disk, data, 4096))
	wantBytes(t, disk, data, 4096)
}

// background returns a channel that gets the outcome of call.
func background(call func() error) <-chan error {
	outcome := make(chan error, 1)
	go func() { outcome <- call() }()
	return outcome
}
