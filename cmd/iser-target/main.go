// Command iser-target serves files, block devices and other storage as SCSI disks, over iSER and
// iSCSI.
package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/internal/cli"
)

func main() {
	root := &cobra.Command{
		Use:   "iser-target",
		Short: "Serve disks over iSER and iSCSI",
		Long: `Serve files, block devices and other storage as SCSI disks, over iSER and iSCSI.

The exit status is 0 when done, 1 after a failure and 2 after wrong usage.`,
	}
	root.AddCommand(serveCommand(), checkCommand(), reloadCommand(), statusCommand(), importCommand())
	os.Exit(cli.Main(root))
}
