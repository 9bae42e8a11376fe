package attach

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

// LinkPrefix is what comes before an attachment's name in the path of the link to its device.
const LinkPrefix = "/dev/disk/by-id/goiser-"

func (a *Attachment) link() string { return LinkPrefix + a.name }

func (a *Attachment) makeLink(device string) error {
	err := os.MkdirAll(filepath.Dir(a.link()), 0o755)
	if err == nil {
		err = renameio.Symlink("../../"+filepath.Base(device), a.link())
	}
	if err != nil {
		return fmt.Errorf("make the link %s: %w", a.link(), err)
	}
	return nil
}

// removeLink removes the link only if it leads to the device, since an attachment in another state directory
// may have taken it over.
func (a *Attachment) removeLink(device string) {
	if target, _ := os.Readlink(a.link()); filepath.Base(target) == filepath.Base(device) {
		_ = os.Remove(a.link())
	}
}
