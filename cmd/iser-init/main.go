// Command iser-init uses remote disks over iSER and iSCSI.
package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/internal/cli"
)

func main() {
	os.Exit(cli.Main(newRoot()))
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "iser-init",
		Short: "Use remote disks over iSER and iSCSI",
		Long: `Use remote disks over iSER and iSCSI.

A disk is named by a URL, SCHEME://[USER%SECRET@]HOST[:PORT]/TARGET/LUN. The scheme picks the
transport, and never falls back to another:

    iser://      iSER on an RDMA device
    iser+tcp://  iSER on the built-in iWARP provider, which needs no device
    iscsi://     iSCSI on TCP

Sizes are in powers of 1024: 4k, 4K and 4KiB are all 4096.
The exit status is 0 when done, 1 after a failure, and 2 for wrong usage.`,
	}
	root.AddCommand(discoverCommand(), infoCommand(), copyCommand(), benchCommand())
	root.AddCommand(flushCommand(), discardCommand(), reservationCommand(), doctorCommand())
	root.AddCommand(attachCommand(), detachCommand(), listCommand())
	return root
}
