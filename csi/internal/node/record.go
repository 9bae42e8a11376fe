package node

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/goiser/goiser/csi/internal/filesystem"
	"github.com/goiser/goiser/csi/internal/volume"
	"github.com/goiser/goiser/initiator/attach"
	"github.com/goiser/goiser/internal/statefile"
)

const recordVersion = 1

// record is what the node stores of a staged volume. The node saves a path here before it attaches or mounts
// anything there, so a crash leaves no device or mount without a record. A recorded path may therefore have
// nothing mounted, and only the kernel can tell.
type record struct {
	key, path string

	volume.Publication
	StagingPath string `json:"staging_path"`
	Block       bool   `json:"block"`
	// Formatting says that the disk was blank, and that mkfs has been started on it and has not succeeded.
	Formatting bool `json:"formatting"`
	// Grown is the size to which the filesystem was last grown. It is saved once that has succeeded.
	Grown int64 `json:"grown"`
	// Targets are the paths at which pods have the volume, which CSI calls target paths.
	Targets []string `json:"targets"`
}

// keyOf returns the name of a volume's record. For the key pvc-1, the attachments are rw-pvc-1 and ro-pvc-1.
func keyOf(volumeID string) string {
	if attach.ValidName(volumeID) && attach.ValidName(readWrite.name(volumeID)) {
		return volumeID
	}
	return "_" + volume.Hash(volumeID) // No disk's name starts so.
}

// load returns an empty record for a volume that is not staged.
func (n *Node) load(key string) (*record, error) {
	v := &record{key: key, path: filepath.Join(n.config.StateDir, "volumes", key+".json")}
	if err := statefile.Load(v.path, recordVersion, v); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return v, nil
}

func (v *record) isStaged() bool { return v.StagingPath != "" }

func (v *record) save() error { return statefile.Save(v.path, recordVersion, v) }

func (v *record) remove() error {
	*v = record{key: v.key, path: v.path}
	return ignoreMissing(os.Remove(v.path))
}

// published returns the target paths that are mounted. Those that cannot be examined count too.
func (v *record) published() []string {
	return slices.DeleteFunc(slices.Clone(v.Targets), func(path string) bool {
		mounted, err := filesystem.At(path)
		return mounted == nil && err == nil
	})
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
