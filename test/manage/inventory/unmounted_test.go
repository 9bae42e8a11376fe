package inventory

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/target/api"
	"github.com/goiser/goiser/test/internal/rig"
)

func TestNoDiskIsMadeInABareMountPoint(t *testing.T) {
	t.Parallel()
	filesystem, s := rig.NewFilesystem(t, "xfs"), prepareTestServer(t)
	mount := func() { rig.Check(t, unix.Mount(filesystem.Dir, s.path("pool"), "", unix.MS_BIND, "")) }
	unmount := func() { rig.Check(t, unix.Unmount(s.path("pool"), unix.MNT_DETACH)) }
	create := func(name string) error { return errOf(s.CreateDisk(s.ctx, api.NewDisk{Name: name, Size: mib})) }
	mount()
	defer unmount()
	s.start()
	rig.Check(t, create("first"))

	unmount()
	s.start()
	refusal, stray := create("second"), s.files("pool")
	mount()
	s.refused(refusal, api.Unavailable, "not to be mounted")
	if len(stray) > 0 {
		t.Errorf("the mount point has %q", stray)
	}

	// A lost file is no reason to refuse another disk.
	rig.Check(t, os.Remove(s.path("pool", "first.disk")))
	rig.Check(t, create("second"))
}
