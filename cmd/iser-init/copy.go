package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/goiser/goiser/initiator/transfer"
	"github.com/goiser/goiser/internal/cli"
)

func copyCommand() *cobra.Command {
	var conn connection
	var options transfer.Options
	var length cli.Size
	cmd := &cobra.Command{
		Use:   "copy SRC DST",
		Short: "Copy to or from a remote disk",
		Long: `Copy to or from a remote disk.

SRC and DST are each a URL, a file, a block device, or - for standard input or output. Bytes of a
disk outside the copy keep their content, even within a block. A file is replaced only once its copy
is complete. Holes and runs of zeros are zeroed remotely, and become holes in a file. Between two
disks of one target, the target moves the data. When copy succeeds the data is durable, unless it
went to standard output.`,
		Example: `  iser-init copy --verify disk.img iser+tcp://host/iqn.2026-01.com.example:disk/0
  iser-init copy --length 1G iser+tcp://host/iqn.2026-01.com.example:disk/0 - | sha256sum`,
		Args: cli.Args("SRC", "DST"),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if cmd.Flags().Changed("length") {
				options.Length = new(int64(length))
			}
			if options.Initiator, err = conn.options(); err != nil {
				return err
			}
			return runCopy(cmd.Context(), args[0], args[1], options)
		},
	}
	flags := cmd.Flags()
	flags.Var((*cli.Size)(&options.Offset), "offset", "start at this byte of the remote disk, or of both")
	flags.Var(&length, "length", "copy this many bytes (default: to the end of the source)")
	flags.BoolVar(&options.Verify, "verify", false, "read the destination back afterwards, and fail if it differs")
	flags.BoolVar(&options.WriteZeros, "write-zeros", false, "write zeros as data, so that the destination is fully allocated")
	conn.addFlags(cmd, oneShotFailAfter)
	return cmd
}

func runCopy(ctx context.Context, source, destination string, options transfer.Options) error {
	switch {
	case source == "" || destination == "":
		return cli.Usagef("SRC or DST is empty; name a URL, a file or -")
	case options.Offset != 0 && !urlStart.MatchString(source) && !urlStart.MatchString(destination):
		return cli.Usagef("--offset is a place on a remote disk, and neither side is a URL")
	case isStdout(destination):
		if term.IsTerminal(unix.Stdout) {
			return cli.Usagef("standard output is a terminal; redirect it, or name a file")
		}
		destination = "-"
	}
	from, err := parseEnd(source, transfer.Stream(os.Stdin, "standard input"))
	if err != nil {
		return err
	}
	to, err := parseEnd(destination, transfer.Stream(os.Stdout, "standard output"))
	if err != nil {
		return err
	}
	if term.IsTerminal(unix.Stderr) {
		var bars progressBars
		defer bars.end()
		options.Progress = bars.show
	}
	return inTermsOfFlags(transfer.Copy(ctx, from, to, options))
}

// isStdout also recognises the file that standard output is redirected to, which must not be replaced.
func isStdout(path string) bool {
	stat, err := os.Stat(path)
	stdout, _ := os.Stdout.Stat()
	return path == "-" || err == nil && stat.Mode().IsRegular() && os.SameFile(stat, stdout)
}

func parseEnd(text string, dash transfer.End) (transfer.End, error) {
	switch {
	case text == "-":
		return dash, nil
	case urlStart.MatchString(text):
		return transfer.Disk(text), checkDiskURL(text)
	}
	return transfer.Path(text), nil
}

// inTermsOfFlags names flags where the library's error names its options.
func inTermsOfFlags(err error) error {
	if errors.Is(err, transfer.ErrTooLong) {
		return fmt.Errorf("%w; use a larger disk, or --length to copy a part", err)
	}
	option, ok := errors.AsType[*transfer.OptionError](err)
	switch {
	case !ok:
		return err
	case option.Option == "Verify":
		return cli.Usagef("--verify %s", option.Problem)
	}
	return fmt.Errorf("--%s %s", strings.ToLower(option.Option), option.Problem)
}
