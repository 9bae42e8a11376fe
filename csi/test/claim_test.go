package test

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// raw stands for a raw block volume where a filesystem is named.
const raw = "raw"

// claim is a volume, with a method for each call that Kubernetes makes about it.
type claim struct {
	*cluster
	name, kind string
	size       int64
	mountFlags []string
	parameters map[string]string
	source     *csi.VolumeContentSource
	// published has the publish context of each node, by its ID.
	published map[string]map[string]string
}

// claim describes a volume, which does not exist until create.
func (c *cluster) claim(name, kind string, pairs ...string) *claim {
	return &claim{cluster: c, name: name, kind: kind, size: 320 * mib, parameters: parameters(pairs...), published: map[string]map[string]string{}}
}

func snapshotSource(id string) *csi.VolumeContentSource {
	return &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: id}}}
}

func (v *claim) fromSnapshot(id string) *claim {
	v.source = snapshotSource(id)
	return v
}

func (v *claim) fromVolume(id string) *claim {
	v.source = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: id}}}
	return v
}

func (v *claim) capability() *csi.VolumeCapability {
	c := &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER},
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: v.kind, MountFlags: v.mountFlags}},
	}
	if v.kind == raw {
		c.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	}
	return c
}

func (v *claim) create() error {
	_, err := v.CreateVolume(v.t.Context(), &csi.CreateVolumeRequest{
		Name: v.name, CapacityRange: &csi.CapacityRange{RequiredBytes: v.size}, Parameters: v.parameters,
		VolumeCapabilities: []*csi.VolumeCapability{v.capability()}, VolumeContentSource: v.source,
	})
	return err
}

func (v *claim) delete() error {
	_, err := v.DeleteVolume(v.t.Context(), &csi.DeleteVolumeRequest{VolumeId: v.name})
	return err
}

func (v *claim) snapshot(name string) (id string, err error) {
	response, err := v.CreateSnapshot(v.t.Context(), &csi.CreateSnapshotRequest{Name: name, SourceVolumeId: v.name})
	return response.GetSnapshot().GetSnapshotId(), err
}

func (c *cluster) deleteSnapshot(id string) error {
	_, err := c.DeleteSnapshot(c.t.Context(), &csi.DeleteSnapshotRequest{SnapshotId: id})
	return err
}

func (v *claim) export(nodeID string) error {
	response, err := v.ControllerPublishVolume(v.t.Context(), &csi.ControllerPublishVolumeRequest{
		VolumeId: v.name, NodeId: nodeID, VolumeCapability: v.capability(), VolumeContext: v.parameters,
	})
	v.published[nodeID] = response.GetPublishContext()
	return err
}

func (v *claim) unexport(nodeID string) error {
	_, err := v.ControllerUnpublishVolume(v.t.Context(), &csi.ControllerUnpublishVolumeRequest{VolumeId: v.name, NodeId: nodeID})
	return err
}

func (v *claim) path(n *node, pod string) string { return filepath.Join(n.dir, v.name+"-"+pod) }

func (v *claim) stage(n *node) error {
	must(v.t, os.MkdirAll(v.path(n, "staged"), 0o750))
	_, err := n.NodeStageVolume(v.t.Context(), &csi.NodeStageVolumeRequest{
		VolumeId: v.name, PublishContext: v.published[n.id], StagingTargetPath: v.path(n, "staged"), VolumeCapability: v.capability(),
	})
	return err
}

func (v *claim) unstage(n *node) error {
	_, err := n.NodeUnstageVolume(v.t.Context(), &csi.NodeUnstageVolumeRequest{VolumeId: v.name, StagingTargetPath: v.path(n, "staged")})
	return err
}

// publish is read-only for the pod called "reader".
func (v *claim) publish(n *node, pod string) error {
	_, err := n.NodePublishVolume(v.t.Context(), &csi.NodePublishVolumeRequest{
		VolumeId: v.name, PublishContext: v.published[n.id], StagingTargetPath: v.path(n, "staged"), TargetPath: v.path(n, pod),
		VolumeCapability: v.capability(), Readonly: pod == "reader",
	})
	return err
}

func (v *claim) unpublish(n *node, pod string) error {
	_, err := n.NodeUnpublishVolume(v.t.Context(), &csi.NodeUnpublishVolumeRequest{VolumeId: v.name, TargetPath: v.path(n, pod)})
	return err
}

// expand grows the disk, and returns the outcome of the node's part.
func (v *claim) expand(n *node, size int64) error {
	v.t.Helper()
	capacity := &csi.CapacityRange{RequiredBytes: size}
	_, err := v.ControllerExpandVolume(v.t.Context(), &csi.ControllerExpandVolumeRequest{VolumeId: v.name, CapacityRange: capacity})
	must(v.t, err)
	_, err = n.NodeExpandVolume(v.t.Context(), &csi.NodeExpandVolumeRequest{VolumeId: v.name, VolumePath: v.path(n, "pod"), CapacityRange: capacity})
	return err
}

// capacity returns the bytes that the pod sees.
func (v *claim) capacity(n *node) int64 {
	v.t.Helper()
	stats, err := n.NodeGetVolumeStats(v.t.Context(), &csi.NodeGetVolumeStatsRequest{VolumeId: v.name, VolumePath: v.path(n, "pod")})
	must(v.t, err)
	return stats.GetUsage()[0].GetTotal()
}

// use makes all the calls that give the volume to the pod called "pod", and leave undoes them.
func (v *claim) use(n *node) *claim {
	v.t.Helper()
	must(v.t, cmp.Or(v.create(), v.export(n.id), v.stage(n), v.publish(n, "pod")))
	return v
}

func (v *claim) leave(n *node) {
	v.t.Helper()
	must(v.t, cmp.Or(v.unpublish(n, "pod"), v.unstage(n), v.unexport(n.id)))
}

// access reads or writes the volume's one piece of data, past the page cache. On a raw block volume
// that is far from where signatures are.
func (v *claim) access(n *node, pod string, flag int, do func(*os.File, []byte, int64) (int, error)) ([]byte, error) {
	path, offset := v.path(n, pod), int64(100*mib)
	if v.kind != raw {
		path, offset = path+"/data", 0
	}
	file, err := os.OpenFile(path, flag|syscall.O_DIRECT, 0o600)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	aligned, err := syscall.Mmap(-1, 0, dataSize, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		return nil, err
	}
	_, err = do(file, aligned, offset)
	return bytes.Clone(aligned), cmp.Or(err, syscall.Munmap(aligned))
}

const dataSize = 4096

func dataOf(seed byte) []byte {
	data := make([]byte, dataSize)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func (v *claim) write(n *node, pod string, seed byte) error {
	_, err := v.access(n, pod, os.O_WRONLY|os.O_CREATE|os.O_SYNC, func(file *os.File, buffer []byte, offset int64) (int, error) {
		copy(buffer, dataOf(seed))
		return file.WriteAt(buffer, offset)
	})
	return err
}

func (v *claim) holds(n *node, pod string, seed byte) {
	v.t.Helper()
	data, err := v.access(n, pod, os.O_RDONLY, (*os.File).ReadAt)
	must(v.t, err)
	if !bytes.Equal(data, dataOf(seed)) {
		v.t.Fatalf("%s does not hold the data %d", v.name, seed)
	}
}

func refused(t *testing.T, err error, code codes.Code, words string) {
	t.Helper()
	if status.Code(err) != code || !strings.Contains(status.Convert(err).Message(), words) {
		t.Fatalf("got %v, want %v with %q", err, code, words)
	}
}
