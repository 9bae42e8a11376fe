package inventory

import (
	"fmt"
	"strings"

	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/internal/pool"
	"github.com/goiser/goiser/target/api"
)

// The limits on what a request may ask for.
const (
	maxImages     = 200_000 // Disks and snapshots together.
	maxHosts      = 20_000
	maxSize       = 1 << 50
	maxGroup      = 64 // Snapshots that are taken at one instant.
	maxInitiators = 64
	maxNetworks   = 64
	maxSecret     = 1024
)

func checkName(kind, name string) error {
	if !config.IsName(name) {
		return api.Invalid.Errorf("%.120q is not a name for a %s; %s", name, kind, config.NameRule)
	}
	return nil
}

// parseImage reads DISK or DISK@SNAPSHOT.
func parseImage(name string) (pool.Image, error) {
	if strings.Contains(name, "@") {
		return parseSnapshot(name)
	}
	return pool.Image{Disk: name}, checkName("disk", name)
}

func parseSnapshot(name string) (pool.Image, error) {
	disk, snapshot, found := strings.Cut(name, "@")
	if !found {
		return pool.Image{}, api.Invalid.Errorf("%.120q is not a snapshot's name; write DISK@NAME", name)
	}
	if err := checkName("disk", disk); err != nil {
		return pool.Image{}, err
	}
	return pool.Image{Disk: disk, Snapshot: snapshot}, checkName("snapshot", snapshot)
}

// describe returns an image's kind and name, for a message.
func describe(id pool.Image) string {
	if id.Snapshot != "" {
		return fmt.Sprintf("snapshot %q", id)
	}
	return fmt.Sprintf("disk %q", id)
}

// someOf lists the first few of many names.
func someOf(names []string) string {
	const most = 5
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}
