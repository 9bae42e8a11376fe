package test

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
)

const (
	driverImage = "localhost/iser-csi:test"
	guestAPI    = "127.0.0.1:9288"
	driverPods  = "/api/v1/namespaces/iser/pods"
	userPods    = "/api/v1/namespaces/default/pods"
)

// The writer makes one file after another, and reads each back from the disk.
const (
	writerScript = `i=0; while [ ! -e /report/stop ]; do
		seq $i $((i+5000)) >/data/$i; sync /data/$i
		[ "$(dd if=/data/$i iflag=direct bs=64k status=none | md5sum)" = "$(seq $i $((i+5000)) | md5sum)" ]
		i=$((i+1)); echo $i >/report/next; mv /report/next /report/written; sleep 1
	done`
	readerScript = `for i in $(seq 0 $((%d-1))); do seq $i $((i+5000)) | cmp - /data/$i; done; ! touch /data/new`
)

// TestKubernetes installs the chart in a real Kubernetes. The control plane runs on this machine, and
// the node is the guest. The sidecars are not run, so the test makes their calls, with their rights.
func TestKubernetes(t *testing.T) {
	if !inGuest() {
		t.Parallel()
		need(t, "etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl", "helm", "containerd", "runc", "busybox")
		out := t.TempDir()
		shell(t, `../build-image "$1" "$2"`, driverImage, out+"/driver.tar")
		address := startControlPlane(t)
		writeCredentials(t, out, guestAPI)
		followGuide(t, out, writeKubeconfig(t, address))
		runInGuest(t, t.Name(), "LAB_OUT="+out, "LAB_MEM=3072", "LAB_FORWARD="+address)
		return
	}
	k := kubernetes{t, os.Getenv("LAB_FORWARD"), adminToken}
	t.Cleanup(k.logEventsIfFailed)
	startKubelet(t, k.address)
	dir := t.TempDir()
	shell(t, `cp /out/{token,ca.crt,key.pem} "$1"`, dir)
	target := startTargetIn(t, dir, os.Getenv("LAB_IP")+":3260", guestAPI)
	s := startSidecars(k, target)

	data := s.provision("data", nil)
	report := t.TempDir()
	k.runPod("writer", "data", report, writerScript, false)
	written := 0
	goesOn := func(after string) {
		t.Helper()
		count := func() int {
			text, _ := os.ReadFile(report + "/written")
			n, _ := strconv.Atoi(strings.TrimSpace(string(text)))
			return n
		}
		before := count()
		s.until("the writer goes on after "+after, func() bool {
			written = count()
			return !k.hasEnded("writer") && written >= before+3
		})
	}
	goesOn("its start")
	if device := shell(t, "grep -o '^/dev/ublkb[0-9]* .*/globalmount ext4' /proc/mounts"); !strings.Contains(device, kubeletDir) {
		t.Fatalf("the volume is mounted as %s", device)
	}
	sessions, err := target.Sessions(t.Context())
	must(t, err)
	if len(sessions) == 0 || sessions[0].Transport != "iser" {
		t.Fatalf("the target's sessions are %+v", sessions)
	}

	target.kill()
	target.start()
	goesOn("the target was killed")

	first := k.driverPod("node")
	if strings.Contains(fmt.Sprint(first.Spec), "ecret") || strings.Contains(fmt.Sprint(first.Spec), "serviceAccountToken") {
		t.Errorf("the node's pod has a secret or a token: %v", first.Spec)
	}
	k.must("DELETE", driverPods+"/"+first.Metadata.Name, "")
	s.until("the driver has a new pod", func() bool {
		pod := k.driverPod("node")
		return pod.Metadata.UID != first.Metadata.UID && pod.Status.Phase == "Running"
	})
	goesOn("the driver's pod was replaced")

	snapshot, err := data.snapshot("first")
	must(t, err)
	k.create("/api/v1/namespaces/default/persistentvolumeclaims", `{"metadata": {"name": "clone"},
		"spec": {"storageClassName": "iser", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": %d}}}}`, data.size)
	clone := s.provision("clone", snapshotSource(snapshot))
	k.runPod("reader", "clone", report, fmt.Sprintf(readerScript, written), true)
	must(t, os.WriteFile(report+"/stop", nil, 0o644))
	s.until("both pods have succeeded", func() bool { return k.hasEnded("reader") && k.hasEnded("writer") })

	s.until("both volumes are detached", func() bool { return len(k.must("GET", attachments, "").Items) == 0 })
	_, err = s.DeleteSnapshot(t.Context(), &csi.DeleteSnapshotRequest{SnapshotId: snapshot})
	must(t, err)
	must(t, data.delete())
	must(t, clone.delete())
	target.checkEmpty()
	if left := shell(t, "find /sys/block -name 'ublk*'; sed -n /ublk/p /proc/mounts; find /var/lib/goiser-csi/{attach,volumes} -type f"); left != "" {
		t.Errorf("the node still has %s", left)
	}
}

// followGuide runs the guide's commands in a folder that has the target's credentials. Its values are
// checked, and then replaced by those that suit the guest.
func followGuide(t *testing.T, dir, kubeconfig string) {
	page, err := os.ReadFile("../../docs/guides/kubernetes.md")
	must(t, err)
	blocks := map[string]string{}
	for _, match := range regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```").FindAllStringSubmatch(string(page), -1) {
		blocks[match[1]] += match[2]
	}
	shell(t, `helm lint --strict ../chart --values <(echo "$4")
		cp testdata/values.yaml "$1"; ln -s "$PWD/.." "$1/csi"; cd "$1"
		HOME=$1 KUBECONFIG=$2 bash -exc "$3"`, dir, kubeconfig, blocks["sh"], blocks["yaml"])
}

func (k kubernetes) runPod(name, claim, report, script string, readOnly bool) {
	k.t.Helper()
	k.create(userPods, `{"metadata": {"name": %q}, "spec": {"hostNetwork": true, "restartPolicy": "Never", "automountServiceAccountToken": false,
		"containers": [{"name": "main", "image": %q, "command": ["/busybox", "sh", "-ec", %q], "terminationMessagePolicy": "FallbackToLogsOnError",
			"volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "report", "mountPath": "/report"}]}],
		"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": %q, "readOnly": %t}}, {"name": "report", "hostPath": {"path": %q}}]}}`,
		name, busyboxImage, script, claim, readOnly, report)
}

// hasEnded fails the test if the pod has failed.
func (k kubernetes) hasEnded(name string) bool {
	k.t.Helper()
	pod := k.must("GET", userPods+"/"+name, "")
	if pod.Status.Phase == "Failed" {
		k.t.Fatalf("the pod %s has failed: %v", name, pod.Status.ContainerStatuses)
	}
	return pod.Status.Phase == "Succeeded"
}

// driverPod returns an empty object while there is no such pod.
func (k kubernetes) driverPod(component string) object {
	k.t.Helper()
	return append(k.must("GET", driverPods+"?labelSelector=app.kubernetes.io/component="+component, "").Items, object{})[0]
}
