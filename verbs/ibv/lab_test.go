//go:build rdma && cgo

package ibv

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/verbs"
)

const timeout = 20 * time.Second

// lab returns a provider and the address of the guest's device, with port 0.
func lab(t testing.TB, options Options) (verbs.Provider, netip.AddrPort) {
	t.Helper()
	if os.Getenv("LAB_IP") == "" {
		t.Skip("needs an RDMA device at $LAB_IP: run it with test/guest/run")
	}
	p, err := New(options)
	must(t, err)
	return p, anyPort(os.Getenv("LAB_IP"))
}

func anyPort(ip string) netip.AddrPort { return netip.AddrPortFrom(netip.MustParseAddr(ip), 0) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, got, want error, words ...string) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
	for _, word := range words {
		if !strings.Contains(got.Error(), word) {
			t.Errorf("%q does not mention %q", got, word)
		}
	}
}

func shell(script string) error {
	if output, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", script, err, output)
	}
	return nil
}

// addLink adds a dummy link with the address 198.51.100.n, and an RDMA device on it if asked.
func addLink(t testing.TB, n int, rdma bool) netip.AddrPort {
	t.Helper()
	ip := fmt.Sprintf("198.51.100.%d", n)
	script := fmt.Sprintf("ip link add extra%d type dummy; ip addr add %s/32 dev extra%[1]d; ip link set extra%[1]d up", n, ip)
	if rdma {
		script += fmt.Sprintf("; rdma link add extra%d_rdma type ${LAB_RDMA:-rxe} netdev extra%[1]d", n)
	}
	must(t, shell(script))
	return anyPort(ip)
}

func listen(t testing.TB, p verbs.Provider, addr netip.AddrPort) verbs.Listener {
	t.Helper()
	l, err := p.Listen(addr)
	must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func mapped(t testing.TB, size int) []byte {
	t.Helper()
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	must(t, err)
	t.Cleanup(func() { _ = unix.Munmap(memory) })
	return memory
}

// side is one end of a connection. The first half of its memory is posted as a receive.
type side struct {
	verbs.Endpoint
	domain verbs.Domain
	region verbs.Region
	qp     verbs.QueuePair
	memory []byte
}

func newSide(t testing.TB, e verbs.Endpoint, config verbs.QueueConfig) *side {
	t.Helper()
	s := &side{Endpoint: e, memory: mapped(t, 4096)}
	var err error
	s.domain, err = e.Device().NewDomain()
	must(t, err)
	s.region, err = s.domain.Register(s.memory, verbs.LocalWrite|verbs.BindWindows)
	must(t, err)
	s.qp, err = e.NewQueuePair(s.domain, config)
	must(t, err)
	t.Cleanup(func() { s.close(t) })
	must(t, s.qp.Post([]verbs.Receive{{ID: 1, To: verbs.Span{Bytes: s.memory[:2048], Key: s.region.LocalKey()}}}, nil))
	return s
}

func (s *side) close(t testing.TB) {
	t.Helper()
	if err := errors.Join(s.qp.Close(), s.region.Close(), s.domain.Close(), s.Close()); err != nil {
		t.Error(err)
	}
}

func shortQueues() verbs.QueueConfig { return verbs.QueueConfig{Sends: 8, Receives: 8, Prepared: 8} }

func resolve(t testing.TB, p verbs.Provider, addr netip.AddrPort) *side {
	t.Helper()
	e, err := p.Resolve(t.Context(), addr)
	must(t, err)
	return newSide(t, e, shortQueues())
}

func connect(t testing.TB, p verbs.Provider, l verbs.Listener, ip netip.Addr) (client, server *side) {
	t.Helper()
	return connectWith(t, p, l, ip, shortQueues())
}

func connectWith(t testing.TB, p verbs.Provider, l verbs.Listener, ip netip.Addr, config verbs.QueueConfig) (client, server *side) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	defer cancel()
	e, err := p.Resolve(ctx, netip.AddrPortFrom(ip, l.Addr().Port()))
	must(t, err)
	client = newSide(t, e, config)
	connected := make(chan error, 1)
	go func() {
		err := client.Establish(ctx, verbs.Offer{ReadsOut: 2, ReadsIn: 8})
		if err != nil {
			t.Error(err)
			_ = l.Close()
		}
		connected <- err
	}()
	e, err = l.Accept()
	must(t, err)
	server = newSide(t, e, config)
	must(t, server.Establish(ctx, verbs.Offer{ReadsOut: 8, ReadsIn: 2}))
	must(t, <-connected)
	return client, server
}

// next sleeps until there is a completion or an error.
func (s *side) next() (verbs.Completion, error) {
	for {
		wakeup, err := s.qp.Arm()
		if err != nil {
			return verbs.Completion{}, err
		}
		for c, err := range verbs.Completions(s.qp) {
			if err != nil {
				return verbs.Completion{}, err
			}
			return *c, nil
		}
		if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(wakeup.FD), Events: unix.POLLIN}}, int(timeout.Milliseconds())); n == 0 {
			return verbs.Completion{}, errors.New("never woken")
		}
	}
}

func (s *side) post(t testing.TB, requests ...verbs.Request) {
	t.Helper()
	chain, err := s.qp.Prepare(requests...)
	must(t, err)
	must(t, s.qp.Post(nil, []verbs.Chain{chain}))
}

// greet checks that a message gets from one side to the other.
func greet(t testing.TB, from, to *side) {
	t.Helper()
	const text = "hello"
	n := copy(from.memory[2048:], text)
	from.post(t, &verbs.Send{Head: verbs.Span{Bytes: from.memory[2048:][:n], Key: from.region.LocalKey()}})
	c, err := to.next()
	must(t, err)
	if got := string(to.memory[:c.Length]); got != text {
		t.Fatalf("received %q, want %q", got, text)
	}
}
