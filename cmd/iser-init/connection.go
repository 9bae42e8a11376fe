package main

import (
	"context"
	"errors"
	"io/fs"
	"regexp"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/chapfile"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/regpool"
	"github.com/goiser/goiser/verbs/ibv"
)

// oneShotFailAfter is the default of --fail-after for the commands that a user waits for.
const oneShotFailAfter = 15 * time.Second

// connection holds the flags of every command that logs in.
type connection struct {
	name                            string
	chap                            chapfile.Files
	registration, polling, logLevel string
	isid                            isid
	depth                           int
	failAfter                       cli.Timeout
	loginTimeout, commandTimeout    time.Duration
}

// addLoginFlags adds the flags that matter even without a disk.
func (c *connection) addLoginFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&c.name, "initiator-name", "", "log in under this `name` (default: from /etc/iscsi/initiatorname.iscsi, else a generated one)")
	flags.StringVar(&c.chap.CHAP, "chap-file", "", "`file` with our CHAP user on one line and the secret on the next")
	flags.StringVar(&c.chap.TargetCHAP, "target-chap-file", "", "the same kind of `file` with what the target must prove, for mutual CHAP")
	flags.DurationVar(&c.loginTimeout, "login-timeout", 30*time.Second, "give up connecting and logging in after this long")
	flags.StringVar(&c.polling, "polling", string(ibv.AutoPolling), "the `way` to read an RDMA device's completions: auto, extended or legacy")
	flags.StringVar(&c.logLevel, "log-level", "warn", "log from this `level` up: debug, info, warn, error or none")
}

// addFlags adds all the flags. A command that has its own --depth defines it first.
func (c *connection) addFlags(cmd *cobra.Command, failAfter time.Duration) {
	c.addLoginFlags(cmd)
	c.failAfter = cli.Timeout(failAfter)
	flags := cmd.Flags()
	flags.Var(&c.isid, "isid", "the session's identifier, 12 hex digits; reservations belong to it and the name")
	flags.StringVar(&c.registration, "registration", string(regpool.Window), "the `strategy` by which iSER opens buffers to the target: window, type1-window, per-command or static")
	flags.Var(&c.failAfter, "fail-after", "fail I/O once the target has been unreachable this long, or never")
	flags.DurationVar(&c.commandTimeout, "command-timeout", 30*time.Second, "abort a command and send it again after this long")
	if flags.Lookup("depth") == nil {
		flags.IntVar(&c.depth, "depth", 32, "most commands in flight on a session")
	}
}

// options checks the flags and reads the files that they name.
func (c *connection) options() (initiator.Options, error) {
	options := initiator.Options{
		InitiatorName:  c.name,
		ISID:           c.isid,
		Depth:          c.depth,
		FailAfter:      time.Duration(c.failAfter),
		LoginTimeout:   c.loginTimeout,
		CommandTimeout: c.commandTimeout,
	}
	if c.depth < 0 || c.depth > iscsi.MaxCommands {
		return options, cli.Usagef("--depth is %d; use 1 to %d", c.depth, iscsi.MaxCommands)
	}
	if c.loginTimeout <= 0 || c.commandTimeout < 0 {
		return options, cli.Usagef("a timeout must be above zero; use a time like 15s")
	}
	var err error
	if options.Registration, options.Polling, err = c.deviceOptions(); err != nil {
		return options, err
	}
	if options.Logger, err = cli.NewLogger(c.logLevel); err != nil {
		return options, err
	}
	if options.CHAP, options.TargetCHAP, err = c.chap.Read(); err != nil {
		return options, err
	}
	options.RenewCHAP = c.chap.Rereadable().Renewer()
	if c.name == "" {
		options.InitiatorName, err = initiator.DefaultName(cli.StateDir())
		if errors.Is(err, fs.ErrPermission) || errors.Is(err, unix.EROFS) {
			options.InitiatorName, err = initiator.DefaultName("")
		}
	} else if err = iscsi.CheckName(c.name); err != nil {
		err = cli.Usagef("--initiator-name: %w", err)
	}
	return options, err
}

// deviceOptions checks the flags that say how to use an RDMA device.
func (c *connection) deviceOptions() (regpool.Strategy, ibv.Polling, error) {
	strategy, err := regpool.ParseStrategy(c.registration)
	if err != nil {
		return "", "", cli.Usagef("--registration: %w", err)
	}
	polling, err := ibv.ParsePolling(c.polling)
	if err != nil {
		return "", "", cli.Usagef("--polling: %w", err)
	}
	return strategy, polling, nil
}

// optionsFor is options, after checking that url names a disk.
func (c *connection) optionsFor(url string) (initiator.Options, error) {
	if err := checkDiskURL(url); err != nil {
		return initiator.Options{}, err
	}
	return c.options()
}

func (c *connection) dial(ctx context.Context, url string) (*initiator.Disk, error) {
	options, err := c.optionsFor(url)
	if err != nil {
		return nil, err
	}
	return initiator.Dial(ctx, url, options)
}

// urlStart also matches a URL with a mistyped scheme or slash, which must not become a file's name.
var urlStart = regexp.MustCompile(`^\s*(?i:[a-z][a-z\d+]*://|(iscsi|iser|iser\+tcp):)`)

// parseURL treats a malformed URL as wrong usage.
func parseURL(text string) (initiator.URL, error) {
	url, err := initiator.ParseURL(text)
	if err != nil {
		return url, cli.Usagef("%w", err)
	}
	return url, nil
}

// checkDiskURL treats a URL without a target and a LUN as wrong usage too.
func checkDiskURL(text string) error {
	url, err := parseURL(text)
	if err == nil && url.LUN == initiator.NoLUN {
		err = cli.Usagef("%v names no disk; write it as %s://%s/TARGET/LUN, and run `iser-init discover` for the targets", url, url.Transport, url.Address())
	}
	return err
}
