// Command iser-target serves files, block devices and other storage as SCSI disks, over iSER and
// iSCSI.
package main

import (
	"os"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/goiser/goiser/internal/cli"
)

func main() {
	root := &cobra.Command{
		Use:   "iser-target",
		Short: "Serve disks over iSER and iSCSI",
		Long: `Serve files, block devices and other storage as SCSI disks, over iSER and iSCSI.

The exit status is 0 when done, 1 after a failure and 2 after wrong usage.`,
		PersistentPreRunE: refuseEmptyFlags,
	}
	root.AddCommand(serveCommand(), checkCommand(), reloadCommand(), statusCommand(), importCommand())
	root.AddCommand(poolCommand(), diskCommand(), snapshotCommand(), hostCommand(), exportCommand(), sessionCommand(), topCommand())
	os.Exit(cli.Main(root))
}

// refuseEmptyFlags keeps a script's unset variable from meaning the default, which may be no CHAP.
func refuseEmptyFlags(cmd *cobra.Command, _ []string) (err error) {
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		if flag.Value.String() == "" {
			err = cli.Usagef("--%s is empty; give a value, or leave the flag out", flag.Name)
		}
	})
	return err
}
