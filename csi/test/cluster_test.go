package test

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"math/big"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/moby/sys/mountinfo"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/goiser/goiser/initiator/attach"
	"github.com/goiser/goiser/target/api"
)

const (
	mib   = 1 << 20
	token = "a-token-that-only-these-tests-know"
)

// target is an iser-target with a pool on XFS, and its API on TLS.
type target struct {
	*process
	*api.Client
	dir, pool, portal, url string
}

func startTarget(t *testing.T, portal, apiAddress string) *target {
	t.Helper()
	dir := t.TempDir()
	writeCredentials(t, dir, apiAddress)
	return startTargetIn(t, dir, portal, apiAddress)
}

// startTargetIn takes a folder with the files of writeCredentials.
func startTargetIn(t *testing.T, dir, portal, apiAddress string) *target {
	t.Helper()
	need(t, "mkfs.xfs", "mkfs.ext4")
	s := &target{Client: api.Local(dir + "/state"), dir: dir, pool: dir + "/pool", portal: portal, url: "https://" + apiAddress}
	shell(t, `image=$(mktemp -p /dev/shm); truncate -s 2G "$image"; mkfs.xfs -q "$image"; mkdir "$1"; mount -o loop "$image" "$1"; rm "$image"`, s.pool)
	t.Cleanup(func() { shell(t, `umount --lazy "$1"`, s.pool) })
	must(t, os.WriteFile(dir+"/target.toml", fmt.Appendf(nil, `
		version = 1
		state_dir = "state"
		[[portal]]
		listen = %q
		[[pool]]
		path = "pool"
		[[target]]
		name = "iqn.2026-01.test.lab:volumes"
		[api]
		listen = %q
		certificate = "ca.crt"
		key = "key.pem"
		[[api.token]]
		name = "kubernetes"
		secret_file = "token"
	`, portal, apiAddress), 0o600))
	s.process = start(t, "iser-target", "serve", "--config", dir+"/target.toml")
	s.await()
	return s
}

func (s *target) await() {
	eventually(s.t, "the target answers", func() bool {
		_, err := s.Pools(s.t.Context())
		return err == nil
	})
}

func writeCredentials(t *testing.T, dir, apiAddress string) {
	must(t, os.WriteFile(dir+"/token", []byte(token+"\n"), 0o600))
	host, _, _ := net.SplitHostPort(apiAddress)
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(24 * time.Hour), IPAddresses: []net.IP{net.ParseIP(host)}}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	must(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	must(t, err)
	must(t, os.WriteFile(dir+"/ca.crt", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}), 0o600))
	must(t, os.WriteFile(dir+"/key.pem", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
}

// checkEmpty fails the test if the target has any disk, snapshot or export.
func (s *target) checkEmpty() {
	s.t.Helper()
	disks, err := s.Disks(s.t.Context())
	must(s.t, err)
	if files := shell(s.t, `find "$1" -type f -size +0`, s.pool); len(disks) > 0 || files != "" {
		s.t.Errorf("the target still has the disks %+v and the files %q", disks, files)
	}
}

// cluster is a target and the driver's controller. The test makes the calls of the sidecars and the kubelets.
type cluster struct {
	csi.ControllerClient
	t          *testing.T
	target     *target
	controller *process
	socket     string
}

func newCluster(t *testing.T) *cluster {
	t.Helper()
	c := &cluster{t: t, target: startTarget(t, freeAddress(t), freeAddress(t))}
	c.startController(c.target.dir + "/token")
	return c
}

func (c *cluster) startController(tokenFile string) {
	c.socket = socketPath(c.t)
	c.controller = start(c.t, "iser-csi", "controller", "--endpoint", "unix://"+c.socket,
		"--server", c.target.url, "--token-file", tokenFile, "--ca-file", c.target.dir+"/ca.crt")
	c.ControllerClient = csi.NewControllerClient(dial(c.t, c.socket))
}

// socketPath is short enough for a socket, whatever the test is called.
func socketPath(t *testing.T) string {
	path := filepath.Join("/dev/shm", "csi-"+rand.Text())
	t.Cleanup(func() { _ = os.Remove(path) })
	return path
}

// dial returns a connection whose calls wait until the socket answers.
func dial(t *testing.T, socket string) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1, MaxDelay: time.Second}, MinConnectTimeout: timeout}),
		grpc.WithDefaultServiceConfig(fmt.Sprintf(`{"methodConfig": [{"name": [{}], "waitForReady": true, "timeout": "%.0fs"}]}`, timeout.Seconds())))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// node is the driver's node service, with a folder for the kubelet's paths.
type node struct {
	csi.NodeClient
	*process
	id, dir, socket string
	attachments     attach.Store
}

func startNode(t *testing.T, name, frontend string) *node {
	t.Helper()
	n := &node{dir: t.TempDir(), socket: socketPath(t)}
	n.attachments = attach.NewStore(n.dir + "/state")
	t.Cleanup(n.clear)
	n.process = start(t, "iser-csi", "node", "--node-name", name, "--endpoint", n.socket, "--state-dir", n.dir+"/state", "--frontend", frontend)
	n.NodeClient = csi.NewNodeClient(dial(t, n.socket))
	info, err := n.NodeGetInfo(t.Context(), &csi.NodeGetInfoRequest{})
	must(t, err)
	n.id = info.GetNodeId()
	return n
}

func (n *node) devices() []attach.Status {
	devices, err := n.attachments.List(context.Background())
	must(n.t, err)
	return devices
}

func (n *node) mounts() (paths []string) {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(n.dir))
	must(n.t, err)
	for _, m := range mounts {
		paths = append(paths, m.Mountpoint)
	}
	return paths
}

// killPod ends the driver and its servers, as the end of its container does.
func (n *node) killPod() {
	n.kill()
	for _, device := range n.devices() {
		if device.PID != 0 {
			_ = syscall.Kill(device.PID, syscall.SIGKILL)
		}
	}
}

// checkEmpty fails the test if the node has any device, mount or record.
func (n *node) checkEmpty() {
	n.t.Helper()
	records, _ := filepath.Glob(n.dir + "/state/volumes/*.json")
	attachments, _ := filepath.Glob(n.dir + "/state/attach/*/record.json")
	if len(n.devices())+len(n.mounts())+len(records)+len(attachments) > 0 {
		n.t.Errorf("the node still has %+v, %q, %q and %q", n.devices(), n.mounts(), records, attachments)
	}
}

// clear removes what a test has left, which it may have done on purpose.
func (n *node) clear() {
	for _, path := range n.mounts() {
		_ = syscall.Unmount(path, syscall.MNT_DETACH)
	}
	for _, device := range n.devices() {
		if a, err := n.attachments.Open(device.Name); err == nil {
			_, _ = a.Detach(context.Background(), true)
		}
	}
}

// parameters returns a StorageClass's parameters from KEY=VALUE pairs. The transport needs no device by default.
func parameters(pairs ...string) map[string]string {
	all := map[string]string{"transport": "iser+tcp"}
	for _, pair := range pairs {
		key, value, _ := strings.Cut(pair, "=")
		all[key] = value
	}
	return all
}
