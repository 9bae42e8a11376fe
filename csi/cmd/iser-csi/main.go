// Command iser-csi gives Kubernetes volumes from an iser-target.
package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/internal/cli"
)

func main() {
	root := &cobra.Command{Use: "iser-csi", Short: "Give Kubernetes volumes from an iser-target"}
	logLevel := root.PersistentFlags().String("log-level", "info", "log from this `level` up: debug, info, warn, error or none")
	root.AddCommand(controllerCommand(logLevel), nodeCommand(logLevel), deviceCommand(logLevel))
	os.Exit(cli.Main(root))
}
