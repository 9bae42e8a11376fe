package test

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"
)

const (
	adminToken   = "the-admin-of-a-cluster-that-lasts-for-one-test"
	kubeletDir   = "/run/kubelet"
	busyboxImage = "localhost/busybox:1"
)

// startControlPlane returns the address of an API server, with the scheduler and the controllers that
// the test's objects need. Without the node controller, nothing minds that the node has no pod network.
func startControlPlane(t *testing.T) (address string) {
	dir, etcd, peer, address := t.TempDir(), "http://"+freeAddress(t), "http://"+freeAddress(t), freeAddress(t)
	host, port, _ := net.SplitHostPort(address)
	shell(t, `cd "$1"; openssl ecparam -name prime256v1 -genkey -noout -out key.pem; echo "$2,admin,1,system:masters" >tokens`, dir, adminToken)
	start(t, "etcd", "--data-dir", dir+"/etcd", "--unsafe-no-fsync", "--listen-client-urls", etcd, "--advertise-client-urls", etcd,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default="+peer)
	start(t, "kube-apiserver", "--etcd-servers", etcd, "--cert-dir", dir, "--bind-address", host, "--secure-port", port,
		"--advertise-address", "192.0.2.2", "--endpoint-reconciler-type", "none", "--service-cluster-ip-range", "192.0.2.128/25",
		"--service-account-key-file", dir+"/key.pem", "--service-account-signing-key-file", dir+"/key.pem", "--service-account-issuer", "test",
		"--token-auth-file", dir+"/tokens", "--authorization-mode", "RBAC", "--allow-privileged", "--disable-admission-plugins", "TaintNodesByCondition")
	eventually(t, "the API server is ready", func() bool {
		time.Sleep(200 * time.Millisecond)
		_, code := kubernetes{t, address, adminToken}.call("GET", "/readyz", "")
		return code == http.StatusOK
	})
	common := []string{"--kubeconfig", writeKubeconfig(t, address), "--secure-port=0", "--leader-elect=false"}
	start(t, append([]string{"kube-scheduler"}, common...)...)
	start(t, append([]string{"kube-controller-manager", "--flex-volume-plugin-dir", dir + "/flex", "--pvclaimbinder-sync-period=1s", "--controllers",
		"daemonset,deployment,replicaset,serviceaccount,root-ca-cert-publisher,persistentvolume-binder,attachdetach"}, common...)...)
	return address
}

func writeKubeconfig(t *testing.T, address string) string {
	path := t.TempDir() + "/kubeconfig"
	must(t, os.WriteFile(path, fmt.Appendf(nil, `{"apiVersion": "v1", "kind": "Config", "current-context": "test",
		"clusters": [{"name": "test", "cluster": {"server": "https://%s", "insecure-skip-tls-verify": true}}],
		"users": [{"name": "admin", "user": {"token": %q}}],
		"contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}]}`, address, adminToken), 0o600))
	return path
}

// startKubelet makes the guest a node, which has the driver's image and one of BusyBox.
func startKubelet(t *testing.T, address string) {
	shell(t, `modprobe -a ublk_drv loop xfs ext4; mount -t cgroup2 none /sys/fs/cgroup; mount --make-rshared /; hostname node`)
	start(t, "containerd", "--config", "testdata/containerd.toml")
	shell(t, `cd "$(mktemp -d)"; cp "$(command -v busybox)" .; tar -cf layer.tar busybox
		echo '{"architecture": "amd64", "os": "linux", "config": {"Entrypoint": ["/busybox", "sleep", "1d"]},
			"rootfs": {"type": "layers", "diff_ids": ["sha256:'$(sha256sum <layer.tar | cut -d" " -f1)'"]}}' >config.json
		echo '[{"Config": "config.json", "RepoTags": ["'$1'"], "Layers": ["layer.tar"]}]' >manifest.json
		tar -cf busybox.tar manifest.json config.json layer.tar
		for image in busybox.tar /out/driver.tar; do ctr --connect-timeout 5m --namespace k8s.io images import $image; done`, busyboxImage)
	start(t, "kubelet", "--config", "testdata/kubelet.yaml", "--kubeconfig", writeKubeconfig(t, address), "--root-dir", kubeletDir,
		"--cert-dir", t.TempDir(), "--node-ip", os.Getenv("LAB_IP"))
}

// kubernetes calls the API server under one token.
type kubernetes struct {
	t              *testing.T
	address, token string
}

// object has the fields of any object or list that the test reads.
type object struct {
	Items    []object
	Metadata struct{ Name, UID, DeletionTimestamp string }
	Spec     map[string]any
	Status   objectStatus
	// Parameters are a StorageClass's. Message is an event's or a refusal's.
	Parameters map[string]string
	Message    string
}

type objectStatus struct {
	Phase             string
	Attached          bool
	ContainerStatuses []any
}

// call returns the status zero if no answer came.
func (k kubernetes) call(method, path, body string) (answer object, code int) {
	k.t.Helper()
	request, err := http.NewRequest(method, "https://"+k.address+path, strings.NewReader(body))
	must(k.t, err)
	request.Header.Set("Authorization", "Bearer "+k.token)
	request.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := kubernetesClient.Do(request)
	if err != nil {
		return object{Message: err.Error()}, 0
	}
	defer response.Body.Close()
	_ = json.NewDecoder(response.Body).Decode(&answer) // A refusal's status is text, and the other fields are still read.
	return answer, response.StatusCode
}

// kubernetesClient keeps its connection, since a handshake is slow in the guest.
var kubernetesClient = &http.Client{Timeout: timeout, Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}}

func (k kubernetes) must(method, path, body string) object {
	k.t.Helper()
	answer, code := k.call(method, path, body)
	if code/100 != 2 {
		k.t.Fatalf("%s %s: status %d: %s", method, path, code, answer.Message)
	}
	return answer
}

func (k kubernetes) create(path, format string, args ...any) {
	k.t.Helper()
	k.must("POST", path, fmt.Sprintf(format, args...))
}

func (k kubernetes) logEventsIfFailed() {
	if !k.t.Failed() {
		return
	}
	events, _ := k.call("GET", "/api/v1/events?fieldSelector=type=Warning", "")
	for _, event := range events.Items {
		k.t.Log(event.Metadata.Name, event.Message)
	}
	k.t.Log(shell(k.t, "tail -n 30 /var/log/pods/*/*/*.log /var/lib/goiser-csi/attach/*/log || true"))
}
