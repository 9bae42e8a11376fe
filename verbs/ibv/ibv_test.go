//go:build rdma && cgo

package ibv

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/verbs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestNewSaysWhetherThereIsADevice(t *testing.T) {
	_, err := New(Options{})
	if found, _ := filepath.Glob("/dev/infiniband/uverbs*"); len(found) > 0 {
		must(t, err)
		return
	}
	wantError(t, err, verbs.ErrNoDevice, "rdma link add")
}

func TestPollingFollowsTheDriverOrTheUser(t *testing.T) {
	onSIW := os.Getenv("LAB_RDMA") == driverSIW
	for options, want := range map[Options]Polling{
		{}: ExtendedPolling, {Polling: "Extended"}: ExtendedPolling, {Polling: LegacyPolling}: LegacyPolling, {LegacyPoll: true}: LegacyPolling,
	} {
		p, addr := lab(t, options)
		if onSIW && options.Polling == "Extended" {
			_, err := p.Listen(addr)
			wantError(t, err, errors.ErrUnsupported, "lab_rdma", "no extended completion queue")
			continue
		} else if onSIW {
			want = LegacyPolling
		}
		got := Describe(resolve(t, p, addr).Device())
		if got.Polling != want || got.Driver != os.Getenv("LAB_RDMA") || got.Firmware == "" || got.RDMACore == "" {
			t.Errorf("with %+v: got %+v, want %s polling", options, got, want)
		}
	}
}

func TestListenErrors(t *testing.T) {
	p, addr := lab(t, Options{})
	for _, ip := range []string{"127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1"} {
		if _, err := p.Listen(anyPort(ip)); err == nil || !strings.Contains(err.Error(), "every RDMA device") {
			t.Errorf("%s: got %v, want a refusal with its reason", ip, err)
		}
	}
	_, err := p.Listen(listen(t, p, addr).Addr())
	wantError(t, err, syscall.EADDRINUSE)
}

func TestAddressWithoutDevice(t *testing.T) {
	p, _ := lab(t, Options{})
	for _, addr := range []netip.AddrPort{addLink(t, 1, false), anyPort("203.0.113.1")} {
		_, err := p.Listen(addr)
		wantError(t, err, verbs.ErrNoDevice, "rdma link")
		_, err = p.Resolve(t.Context(), netip.AddrPortFrom(addr.Addr(), 3260))
		wantError(t, err, verbs.ErrNoDevice, "rdma link")
	}
}

func TestPeerThatSpeaksOnlyTCP(t *testing.T) {
	p, addr := lab(t, Options{})
	for _, hangsUp := range []bool{false, true} {
		tcp, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(addr))
		must(t, err)
		defer tcp.Close()
		if hangsUp {
			go func() {
				if conn, err := tcp.Accept(); err == nil {
					_ = conn.Close()
				}
			}()
		}
		s := resolve(t, p, tcp.Addr().(*net.TCPAddr).AddrPort())
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		wantError(t, s.Establish(ctx, verbs.Offer{}), verbs.ErrRefused, "TCP")
	}
}

func TestIPv6(t *testing.T) {
	p, _ := lab(t, Options{})
	addr := anyPort(os.Getenv("LAB_IP6"))
	l := listen(t, p, addr)
	client, server := connect(t, p, l, addr.Addr())
	greet(t, client, server)
	if client.RemoteAddr() != l.Addr() || server.RemoteAddr().Addr() != addr.Addr() {
		t.Errorf("the peers are %s and %s; the listener is %s", client.RemoteAddr(), server.RemoteAddr(), l.Addr())
	}
}

func TestDepthsAreThePeers(t *testing.T) {
	p, addr := lab(t, Options{})
	client, server := connect(t, p, listen(t, p, addr), addr.Addr())
	if got := client.Peer(); got.ReadsOut != 8 || got.ReadsIn != 2 {
		t.Errorf("the server offered 8 out and 2 in; the client saw %d and %d", got.ReadsOut, got.ReadsIn)
	}
	if got := server.Peer(); got.ReadsOut != 2 || got.ReadsIn != 8 {
		t.Errorf("the client offered 2 out and 8 in; the server saw %d and %d", got.ReadsOut, got.ReadsIn)
	}
}

func TestWildcardServesEveryDevice(t *testing.T) {
	p, first := lab(t, Options{})
	second := addLink(t, 2, true)
	l := listen(t, p, netip.AddrPortFrom(netip.IPv4Unspecified(), 3260))
	names := make(map[string]bool)
	for _, addr := range []netip.AddrPort{first, second} {
		client, server := connect(t, p, l, addr.Addr())
		greet(t, client, server)
		greet(t, server, client)
		names[server.Device().Name()] = true
	}
	if len(names) != 2 {
		t.Errorf("served through %v, want two devices", names)
	}
}

func TestRemovalWakesTheOwner(t *testing.T) {
	p, _ := lab(t, Options{})
	addr := addLink(t, 3, true)
	l := listen(t, p, addr)
	client, server := connect(t, p, l, addr.Addr())
	greet(t, client, server)

	deleteLink(t, "extra3_rdma", func() {
		for _, s := range []*side{server, client} {
			_, err := s.next()
			wantError(t, err, verbs.ErrDisconnected)
		}
		_, err := l.Accept()
		wantError(t, err, verbs.ErrNoDevice, "removed")
		client.close(t)
		server.close(t)
		must(t, l.Close())
	})

	// The library must have survived the loss of its context.
	must(t, shell("rdma link add extra3_rdma type ${LAB_RDMA:-rxe} netdev extra3"))
	client, server = connect(t, p, listen(t, p, addr), addr.Addr())
	greet(t, client, server)
}

func TestDeviceThatAListenerHasLeftCanBeRemoved(t *testing.T) {
	p, _ := lab(t, Options{})
	// Only on RoCE does a listener leave a device that loses the address, whatever the guest's own is.
	addr := addLink(t, 4, false)
	must(t, shell("rdma link add extra4_rdma type rxe netdev extra4"))
	l := listen(t, p, addr)
	accepted := make(chan error, 1)
	go func() {
		_, err := l.Accept()
		accepted <- err
	}()
	must(t, shell("ip address flush dev extra4"))
	for began := time.Now(); l.(*listener).binding.Load() != nil; time.Sleep(time.Millisecond) {
		if time.Since(began) > timeout {
			t.Fatal("the listener stays on a device that has lost its address")
		}
	}
	deleteLink(t, "extra4_rdma", func() {})
	must(t, l.Close())
	wantError(t, <-accepted, net.ErrClosed)
}

// deleteLink deletes an RDMA device, which must not hang once letGo has returned.
func deleteLink(t *testing.T, name string, letGo func()) {
	t.Helper()
	deleted := make(chan error, 1)
	go func() { deleted <- shell("rdma link delete " + name) }()
	letGo()
	select {
	case err := <-deleted:
		must(t, err)
	case <-time.After(timeout):
		t.Fatal("the link's deletion hangs")
	}
}

func TestNothingStaysOpen(t *testing.T) {
	p, addr := lab(t, Options{})
	cycle := func() int {
		l := listen(t, p, addr)
		client, server := connect(t, p, l, addr.Addr())
		greet(t, client, server)
		client.close(t)
		server.close(t)
		must(t, l.Close())
		open, err := os.ReadDir("/proc/self/fd")
		must(t, err)
		if n := len(p.(*provider).devices); n != 0 {
			t.Errorf("%d devices are still open", n)
		}
		return len(open)
	}
	// The first cycle starts librdmacm.
	if before, after := cycle(), cycle(); after != before {
		t.Errorf("%d descriptors became %d", before, after)
	}
}

func TestWindowBoundTwiceInOnePost(t *testing.T) {
	p, addr := lab(t, Options{})
	client, _ := connect(t, p, listen(t, p, addr), addr.Addr())
	w, err := client.qp.NewWindow()
	if client.Device().Limits().MaxWindows == 0 {
		wantError(t, err, errors.ErrUnsupported)
		return
	}
	must(t, err)
	first := verbs.Bind{Window: w, Region: client.region, Bytes: client.memory, Access: verbs.RemoteRead, Key: w.InitialKey().Next()}
	second := first
	second.Key, second.Work = first.Key.Next(), verbs.Work{ID: 7, Signal: true}
	client.post(t, &first, &verbs.Invalidate{Key: first.Key}, &second)
	if c, err := client.next(); err != nil || c.ID != 7 {
		t.Fatalf("got %+v, %v; want the second Bind's completion", c, err)
	}
}

// Root is exempt from the limit, so the test runs itself again as another user.
func TestLockedMemory(t *testing.T) {
	p, addr := lab(t, Options{})
	if os.Geteuid() == 0 {
		cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^TestLockedMemory$")
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}
	var limit unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit))
	must(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 1 << 20, Max: limit.Max}))
	defer func() { must(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit)) }()

	s := resolve(t, p, netip.AddrPortFrom(addr.Addr(), 3260))
	if !s.Device().Limits().PinsMemory {
		t.Error("PinsMemory is not set")
	}
	_, err := s.domain.Register(mapped(t, 2<<20), verbs.LocalWrite)
	wantError(t, err, verbs.ErrLockedMemory, "2048 KiB", "1024 KiB", "ulimit -l", "LimitMEMLOCK=")
}
