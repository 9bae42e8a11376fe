// Gotgtd is gotgt as a peer for tests. `gotgtd NAME FILE` serves FILE as LUN 0 on port 3260 of every
// address, so it belongs in a network namespace of its own.
package main

import (
	"log"
	"os"

	"github.com/gostor/gotgt/pkg/config"
	_ "github.com/gostor/gotgt/pkg/port/iscsit" // Registers the driver.
	"github.com/gostor/gotgt/pkg/scsi"
	_ "github.com/gostor/gotgt/pkg/scsi/backingstore" // Registers the file store.
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: gotgtd NAME FILE")
	}
	log.Fatal(serve(os.Args[1], os.Args[2]))
}

func serve(name, file string) error {
	settings := &config.Config{
		Storages:     []config.BackendStorage{{DeviceID: 1, Path: "file:" + file, Online: true, BlockShift: 9}},
		ISCSIPortals: []config.ISCSIPortalInfo{{Portal: "127.0.0.1:3260"}},
		ISCSITargets: map[string]config.ISCSITarget{
			name: {TPGTs: map[string][]uint64{"1": {0}}, LUNs: map[string]uint64{"0": 1}},
		},
	}
	if err := scsi.InitSCSILUMap(settings); err != nil {
		return err
	}
	driver, err := scsi.NewTargetDriver("iscsi", scsi.NewSCSITargetService())
	if err != nil {
		return err
	}
	if err := driver.NewTarget(name, settings); err != nil {
		return err
	}
	return driver.Run(3260)
}
