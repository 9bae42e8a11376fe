package main

import (
	"context"
	"fmt"
	"io"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/cmd/iser-target/internal/display"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target/api"
)

func sessionCommand() *cobra.Command {
	return group("session", "Show and end a running server's sessions",
		"A session is one login of an initiator to a target. A host has one for each path.",
		sessionListCommand(), sessionEndCommand())
}

func sessionListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List the sessions, with their counters",
		Long: `List the sessions, oldest first. The counters and the latency run from each session's login. THROTTLED
counts the commands that a limit has made wait. For the present rates, use status or top.`,
		Args: cli.Args(),
	}
	return withAPI(cmd, func(ctx context.Context, c *api.Client, _ []string) ([]api.Session, error) {
		return c.Sessions(ctx)
	}, showSessions)
}

func showSessions(w io.Writer, sessions []api.Session) {
	display.Row(w, "ID", "HOST", "INITIATOR", "FROM", "TRANSPORT", "UP", "IN FLIGHT", "READS", "WRITES", "READ", "WRITTEN", "THROTTLED", "MEAN", "99% WITHIN")
	for _, s := range sessions {
		display.Row(w, s.ID, s.Host, s.Initiator, s.Remote, s.Transport, display.Since(s.Since), s.InFlight, s.Reads, s.Writes,
			display.Size(int64(s.BytesRead)), display.Size(int64(s.BytesWritten)), s.Throttled, display.Latency(s.MeanLatency), display.Latency(s.P99Latency))
	}
}

// endedSession is the answer of session end.
type endedSession struct {
	ID uint64 `json:"id"`
}

func sessionEndCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "end ID",
		Short: "End a session",
		Long: `Cut the connection of a session from session list, and abort its commands. Most initiators log in again at
once and repeat those commands. To keep a host from a disk, use export remove.`,
		Example: "  iser-target session end 7",
		Args:    cli.Args("ID"),
	}
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (endedSession, error) {
		id, err := strconv.ParseUint(args[0], 10, 64)
		if err != nil {
			return endedSession{}, cli.Usagef("%q is not a session's ID; give a number from 'iser-target session list'", args[0])
		}
		return endedSession{id}, c.EndSession(ctx, id)
	}, func(w io.Writer, ended endedSession) { fmt.Fprintln(w, "ended session", ended.ID) })
}
