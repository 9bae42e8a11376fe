package boot

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/goiser/goiser/test/internal/guest"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	sector         = 512
	diskSize       = 32 << 20
	partitionStart = 1 << 20

	// longestAdvertisedRead is what the Block Limits page allows, which firmware does not ask for.
	longestAdvertisedRead = 1 << 20
)

// grubScript reads a file through the firmware, and writes the disk by saving a variable.
const grubScript = `
serial
terminal_output serial
sha256sum /payload
set booted=$grub_platform
save_env --file /grubenv booted
halt
`

// bootableDisk returns an image that starts GRUB under both BIOS and UEFI, and has payload in a file.
func bootableDisk(t *testing.T, payload []byte) string {
	guest.Need(t, "grub-mkimage", "mformat")
	bootSector := read(t, installed(t, "/usr/lib/grub/i386-pc/boot.img"))
	installed(t, "/usr/lib/grub/x86_64-efi")
	dir, files := t.TempDir(), t.TempDir()
	write(t, files+"/payload", payload)
	write(t, files+"/grub.cfg", []byte(grubScript))
	rig.Run(t, "grub-editenv", files+"/grubenv", "create")

	// Like the loaders that distributions ship, this one has all of its modules inside.
	loader := files + "/EFI/BOOT/BOOTX64.EFI"
	rig.Check(t, os.MkdirAll(filepath.Dir(loader), 0o700))
	write(t, dir+"/early.cfg", []byte("insmod part_msdos\nsearch --file /payload --set root\nsource /grub.cfg\n"))
	rig.Run(t, "grub-mkstandalone", "-O", "x86_64-efi", "--locales=", "--fonts=", "--themes=", "-o", loader, "boot/grub/grub.cfg="+dir+"/early.cfg")
	if size := len(read(t, loader)); size <= 2*longestAdvertisedRead {
		t.Fatalf("a loader of %d bytes is too small to need a long read", size)
	}
	rig.Run(t, "grub-mkimage", "-O", "i386-pc", "-p", "(,msdos1)/", "-o", dir+"/core.img",
		"biosdisk", "part_msdos", "fat", "normal", "serial", "hashsum", "gcry_sha256", "loadenv", "halt")

	image := rig.File(t, diskSize, append(withPartition(bootSector), read(t, dir+"/core.img")...)...)
	rig.Run(t, "mformat", "-i", partitionOf(image), "-T", fmt.Sprint((diskSize-partitionStart)/sector), "-h", "64", "-s", "32", "::")
	rig.Run(t, "mcopy", "-i", partitionOf(image), "-s", files+"/payload", files+"/grub.cfg", files+"/grubenv", files+"/EFI", "::")
	return image
}

// withPartition gives a boot sector a table with one EFI system partition.
func withPartition(bootSector []byte) []byte {
	const tableStart, tableEnd, active, efiSystem = 446, 510, 0x80, 0xef
	table := bootSector[tableStart:tableEnd]
	clear(table)
	table[0], table[4] = active, efiSystem
	binary.LittleEndian.PutUint32(table[8:], partitionStart/sector)
	binary.LittleEndian.PutUint32(table[12:], (diskSize-partitionStart)/sector)
	return bootSector
}

// partitionOf names an image's partition as mtools does.
func partitionOf(image string) string { return fmt.Sprint(image, "@@", partitionStart) }

// installed returns the path of a file that test/guest/run installs.
func installed(t *testing.T, path string) string {
	t.Helper()
	if _, err := os.Stat(path); err != nil {
		guest.Missing(t, err.Error()+"; run test/guest/run --install")
	}
	return path
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	content, err := os.ReadFile(path)
	rig.Check(t, err)
	return content
}

func write(t *testing.T, path string, content []byte) {
	t.Helper()
	rig.Check(t, os.WriteFile(path, content, 0o600))
}
