package migrate

import (
	"fmt"
	"strings"

	"github.com/goiser/goiser/internal/config"
)

// claims are the disks that are kept, by each of the things that only one disk may have.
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

// check lets a file or an image be several LUNs, if all agree about it.
func (c claims) check(disk config.Disk) error {
	for _, name := range claimsOf(disk) {
		other, taken := c[name]
		_, samePath := c["path "+disk.Path]
		if other.LUN = disk.LUN; taken && (other != disk || !samePath) {
			return fmt.Errorf("another LUN has the %s, with other settings", name)
		}
	}
	return nil
}
