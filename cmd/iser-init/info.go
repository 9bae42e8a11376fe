package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/cli"
)

func infoCommand() *cobra.Command {
	var conn connection
	var wantJSON bool
	cmd := &cobra.Command{
		Use:   "info URL",
		Short: "Describe a remote disk and the session to it",
		Args:  cli.Args("URL"),
		RunE: func(cmd *cobra.Command, args []string) error {
			disk, err := conn.dial(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			defer disk.Close()
			if wantJSON {
				return cli.WriteJSON(cmd.OutOrStdout(), disk.Info())
			}
			return printInfo(cmd.OutOrStdout(), disk.Info())
		},
	}
	cmd.Flags().BoolVar(&wantJSON, "json", false, "print JSON")
	conn.addFlags(cmd, oneShotFailAfter)
	return cmd
}

func printInfo(w io.Writer, info initiator.Info) error {
	var out strings.Builder
	row := func(name string, value any) {
		switch value {
		case "":
			return
		case true:
			value = "yes"
		case false:
			value = "no"
		}
		fmt.Fprintf(&out, "%-21s%s\n", name, cli.Printable(fmt.Sprint(value)))
	}
	row("target", info.Target)
	row("LUN", info.LUN)
	row("model", strings.TrimSpace(info.Vendor+" "+info.Product+" "+info.Revision))
	row("serial", info.Serial)
	row("NAA", info.NAA)
	row("size", fmt.Sprintf("%s (%d bytes)", cli.Size(info.Size).Rounded(), info.Size))
	row("block size", fmt.Sprintf("%d (physical %d)", info.BlockSize, info.PhysicalBlockSize))
	row("read-only", info.ReadOnly)
	row("write cache", info.WriteCache)
	row("thin", info.Thin)
	row("initiator", info.InitiatorName)
	row("transport", info.Transport)
	row("depth", info.Depth)
	row("largest command", cli.Size(info.MaxTransfer))
	if info.Transport == initiator.TCP {
		row("header digest", info.HeaderDigest)
		row("data digest", info.DataDigest)
	} else {
		row("device", info.Device)
		row("registration", info.Registration)
		row("polling", string(info.Polling))
		row("remote invalidation", info.RemoteInvalidation)
	}
	_, err := io.WriteString(w, out.String())
	return err
}
