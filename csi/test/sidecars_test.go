package test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/goiser/goiser/csi/internal/plugin"
)

const attachments = "/apis/storage.k8s.io/v1/volumeattachments"

// sidecars does the work of the provisioner and the attacher. It calls the driver in the chart's
// controller pod, and calls Kubernetes with that pod's token.
type sidecars struct {
	*cluster
	admin, own kubernetes
	claims     map[string]*claim
}

func startSidecars(admin kubernetes, target *target) *sidecars {
	t := admin.t
	var volumes string
	eventually(t, "the controller listens", func() bool {
		volumes = filepath.Join(kubeletDir, "pods", admin.driverPod("controller").Metadata.UID, "volumes")
		_, err := os.Stat(volumes + "/kubernetes.io~empty-dir/socket/csi.sock")
		return err == nil
	})
	socket := socketPath(t)
	must(t, os.Symlink(volumes+"/kubernetes.io~empty-dir/socket/csi.sock", socket))
	s := &sidecars{
		cluster: &cluster{ControllerClient: csi.NewControllerClient(dial(t, socket)), t: t, target: target},
		admin:   admin, own: kubernetes{t, admin.address, shell(t, `cat "$1"/kubernetes.io~projected/*/token`, volumes)}, claims: map[string]*claim{},
	}
	if _, code := s.own.call("GET", "/api/v1/namespaces/iser/secrets/iser-csi", ""); code != http.StatusForbidden {
		t.Errorf("the sidecars read a Secret with the status %d", code)
	}
	return s
}

// provision makes a volume of the chart's StorageClass, for the claim of the same name.
func (s *sidecars) provision(name string, source *csi.VolumeContentSource) *claim {
	class := s.own.must("GET", "/apis/storage.k8s.io/v1/storageclasses/iser", "")
	v := s.claim(name, class.Parameters["csi.storage.k8s.io/fstype"])
	v.parameters, v.source, v.size = class.Parameters, source, 100*mib
	must(s.t, v.create())
	s.claims[name] = v
	s.own.create("/api/v1/persistentvolumes", `{"metadata": {"name": %q}, "spec": {"storageClassName": "iser", "accessModes": ["ReadWriteOnce"],
		"claimRef": {"namespace": "default", "name": %[1]q}, "capacity": {"storage": %d},
		"csi": {"driver": %q, "volumeHandle": %[1]q, "fsType": %[4]q}}}`, name, v.size, plugin.Name, v.kind)
	return v
}

// until is eventually, and meanwhile attaches and detaches what Kubernetes asks for.
func (s *sidecars) until(what string, holds func() bool) {
	s.t.Helper()
	eventually(s.t, what, func() bool {
		for _, attachment := range s.own.must("GET", attachments, "").Items {
			s.reconcile(attachment)
		}
		return holds()
	})
	s.t.Log(what)
}

func (s *sidecars) reconcile(attachment object) {
	leaving := attachment.Metadata.DeletionTimestamp != ""
	if attachment.Status.Attached && !leaving {
		return
	}
	drivers, _ := s.own.must("GET", "/apis/storage.k8s.io/v1/csinodes/node", "").Spec["drivers"].([]any)
	if len(drivers) == 0 {
		return // The driver has yet to register with the kubelet.
	}
	nodeID := drivers[0].(map[string]any)["nodeID"].(string)
	v := s.claims[attachment.Spec["source"].(map[string]any)["persistentVolumeName"].(string)]
	path := attachments + "/" + attachment.Metadata.Name
	if leaving {
		must(s.t, v.unexport(nodeID))
		s.own.must("PATCH", path, `{"metadata": {"finalizers": []}}`)
		return
	}
	s.own.must("PATCH", path, fmt.Sprintf(`{"metadata": {"finalizers": ["external-attacher/%s"]}}`, strings.ReplaceAll(plugin.Name, ".", "-")))
	must(s.t, v.export(nodeID))
	context, err := json.Marshal(v.published[nodeID])
	must(s.t, err)
	s.own.must("PATCH", path+"/status", fmt.Sprintf(`{"status": {"attached": true, "attachmentMetadata": %s}}`, context))
}
