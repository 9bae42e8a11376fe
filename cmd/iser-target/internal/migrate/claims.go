package migrate

import (
	"fmt"
	"strings"

	"github.com/goiser/goiser/internal/config"
)

// claims indexes the disks that have been kept by path, serial number and NAA, each of which must be unique.
type claims map[string]config.Disk

func claimsOf(disk config.Disk) (names []string) {
	if kind, _ := config.SplitPath(disk.Path); kind != config.Memory && kind != config.Null {
		names = append(names, "path "+disk.Path)
	}
	if disk.Serial != "" {
		names = append(names, "serial number "+strings.TrimSpace(disk.Serial), "NAA "+disk.NAA)
	}
	return names
}

func (c claims) add(disk config.Disk) {
	for _, name := range claimsOf(disk) {
		c[name] = disk
	}
}

// check refuses a disk whose path, serial number or NAA is taken. Several LUNs may have the same file or image, if
// all their settings agree.
func (c claims) check(disk config.Disk) error {
	for _, name := range claimsOf(disk) {
		other, taken := c[name]
		_, samePath := c["path "+disk.Path]
		other.LUN = disk.LUN
		if taken && (other != disk || !samePath) {
			return fmt.Errorf("another LUN has the %s, with other settings", name)
		}
	}
	return nil
}
