package boot

import (
	"os"
	"testing"

	"github.com/goiser/goiser/test/internal/rig"
)

// OVMF reads the whole loader at once, and iPXE passes that on as one command.
func TestOVMF(t *testing.T) {
	payload := rig.Random(2, 256<<10)
	image := bootableDisk(t, payload)
	server := serve(t, image, 0, nil)
	cache, err := os.UserCacheDir()
	rig.Check(t, err)
	console := boot(t, sanboot(server, 0), "-device", "virtio-net-pci,netdev=net,romfile=",
		"-bios", installed(t, "/usr/share/ovmf/OVMF.fd"), "-kernel", installed(t, cache+"/rdma-lab/ipxe.efi"))
	checkBoot(t, server, console, image, payload, "efi")
}
