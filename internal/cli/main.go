// Package cli holds what both programs share. [Main] runs a command and turns its error into an exit status,
// [ParseSize] and [ReadCredentials] read what users give, and [Printable] and [WriteJSON] make a peer's text safe
// to print.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"
)

// Exit statuses.
const (
	exitDone   = 0
	exitFailed = 1
	exitUsage  = 2
)

// version is set by the linker in packaged builds.
var version string

type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

// Usagef returns an error that ends the program with status 2, for wrong usage.
func Usagef(format string, args ...any) error {
	return usageError{fmt.Errorf(format, args...)}
}

// Main runs a program and returns its exit status. The first SIGINT or SIGTERM cancels the
// command's context, and the second ends the process. An error is printed as one line; it counts
// as wrong usage if it is from [Usagef], or arose before a command's RunE.
func Main(root *cobra.Command) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop)

	// With GOMAXPROCS at 1, the runtime takes the processor away from every system call that waits, so a reactor
	// could not wait in epoll and keep its thread.
	if runtime.NumCPU() == 1 && os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(2)
	}

	root.Version = Version()
	root.SilenceErrors, root.SilenceUsage, root.DisableAutoGenTag = true, true, true
	root.AddCommand(manualCommand())
	root.InitDefaultCompletionCmd()
	var started bool
	noteStart(root, &started)

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return exitDone
	}
	status, message := exitFailed, err.Error()
	switch {
	case !started:
		status, message = exitUsage, fmt.Sprintf("%s; see '%s --help'", withoutCredentials(message), cmd.CommandPath())
	case errors.As(err, new(usageError)):
		status = exitUsage
	case ctx.Err() != nil:
		message = strings.NewReplacer(ctx.Err().Error(), "interrupted", context.Cause(ctx).Error(), "interrupted").Replace(message)
	}
	fmt.Fprintf(root.ErrOrStderr(), "%s: %s\n", root.Name(), Printable(strings.ReplaceAll(message, "\n", "; ")))
	return status
}

// noteStart makes every command set *started as it begins its work. One that only groups others
// is made to fail, where cobra would print its help and succeed.
func noteStart(cmd *cobra.Command, started *bool) {
	if run := cmd.RunE; run != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			*started = true
			return run(cmd, args)
		}
	} else if cmd.Run == nil {
		cmd.Args, cmd.RunE = cobra.ArbitraryArgs, needSubcommand
	}
	for _, sub := range cmd.Commands() {
		noteStart(sub, started)
	}
}

func needSubcommand(cmd *cobra.Command, args []string) error {
	var names []string
	for _, sub := range cmd.Commands() {
		if sub.IsAvailableCommand() {
			names = append(names, sub.Name())
		}
	}
	if len(args) == 0 {
		return fmt.Errorf("name a command: %s", strings.Join(names, ", "))
	}
	return fmt.Errorf("unknown command %q; use one of %s", args[0], strings.Join(names, ", "))
}

// withoutCredentials hides the secret of a misplaced URL, which the parser's messages quote.
func withoutCredentials(message string) string {
	start, end := strings.Index(message, "://"), strings.LastIndex(message, "@")
	if start < 0 || end < start {
		return message
	}
	return message[:start] + "://***" + message[end:]
}

// Version returns the version of the running program.
func Version() string {
	if info, ok := debug.ReadBuildInfo(); ok && version == "" {
		return info.Main.Version
	}
	return version
}

func manualCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "manual DIR",
		Short:  "Write the manual pages into a folder",
		Hidden: true,
		Args:   Args("DIR"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := os.MkdirAll(args[0], 0o755); err != nil {
				return err
			}
			return doc.GenManTree(cmd.Root(), &doc.GenManHeader{Section: "8", Source: "goiser " + Version(), Manual: "goiser"}, args[0])
		},
	}
}

// Args accepts exactly the named arguments, and says which one is missing.
func Args(names ...string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		switch {
		case len(args) < len(names):
			return fmt.Errorf("missing %s", strings.Join(names[len(args):], " and "))
		case len(args) > len(names):
			return fmt.Errorf("unexpected argument %q", args[len(names)])
		}
		return nil
	}
}
