package main

import (
	"context"
	"io"
	"net/netip"
	"strings"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/cmd/iser-target/internal/display"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target/api"
)

func hostCommand() *cobra.Command {
	return group("host", "Manage the hosts that a running server exports disks to",
		`A host is a name for one or more initiators, with the networks that they may come from and their CHAP
secrets. The initiators that the configuration's rules name are listed too, with the owner "file".`,
		hostAddCommand(), hostListCommand(), hostShowCommand(), hostSetCommand(), hostLimitCommand(), hostRemoveCommand())
}

func hostAddCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "add NAME --initiator IQN",
		Short: "Add a host",
		Long: `Add a host. It sees no disk until one is exported to it. Adding a host that exists with the same settings
is no error.

An initiator chooses its own name, so only CHAP keeps one host from posing as another. A CHAP file has the
user on one line and the secret on the next.`,
		Example: `  iser-target host add node1 --initiator iqn.2026-01.com.example:node1
  iser-target host add node2 --initiator iqn.2026-01.com.example:node2 --network 192.0.2.0/24 --chap-file node2.chap`,
		Args: cli.Args("NAME"),
	}
	flags := addHostFlags(cmd)
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (api.Host, error) {
		if len(flags.initiators) == 0 {
			return api.Host{}, cli.Usagef("a host needs its initiator's name; give --initiator")
		}
		settings, err := flags.over(api.Host{Name: args[0]})
		if err != nil {
			return api.Host{}, err
		}
		return c.AddHost(ctx, settings)
	}, showHost)
}

func hostSetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "set NAME",
		Short: "Change a host's initiators, networks or secrets",
		Long: `Change a host. --initiator and --network replace the whole list, and what is not given stays as it is.
Sessions that the new settings would not admit end at once.

The server never returns a secret, so a host that has CHAP needs its files again each time, or --no-chap.
To change a secret without ending a session, give the old one as --previous-chap-file until the host has
the new one.`,
		Example: "  iser-target host set node2 --chap-file node2.new --previous-chap-file node2.chap",
		Args:    cli.Args("NAME"),
	}
	flags := addHostFlags(cmd)
	anyNetwork := cmd.Flags().Bool("any-network", false, "admit the host from any address")
	noCHAP := cmd.Flags().Bool("no-chap", false, "admit the host without CHAP")
	noMutualCHAP := cmd.Flags().Bool("no-mutual-chap", false, "stop answering mutual CHAP")
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (api.Host, error) {
		if *anyNetwork && len(flags.networks) > 0 || *noCHAP && flags.chapFile != "" || (*noCHAP || *noMutualCHAP) && flags.mutualFile != "" {
			return api.Host{}, cli.Usagef("a setting is both given and removed; leave out one of the two flags")
		}
		host, err := c.Host(ctx, args[0])
		if err != nil {
			return api.Host{}, err
		}
		if *anyNetwork {
			host.Networks = nil
		}
		settings, err := flags.over(host)
		switch {
		case err != nil:
			return api.Host{}, err
		case *noCHAP || host.Owner != api.OwnerAPI: // The server refuses to change a host of the file, and says why.
		case host.CHAPUser != "" && flags.chapFile == "":
			return api.Host{}, cli.Usagef("the host %s has CHAP, and the server never returns a secret; give --chap-file again, or --no-chap", host.Name)
		case host.MutualCHAPUser != "" && flags.mutualFile == "" && !*noMutualCHAP:
			return api.Host{}, cli.Usagef("the host %s has mutual CHAP; give --mutual-chap-file again, or --no-mutual-chap", host.Name)
		}
		return c.SetHost(ctx, settings)
	}, showHost)
}

func hostListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the hosts", Args: cli.Args()}
	return withAPI(cmd, func(ctx context.Context, c *api.Client, _ []string) ([]api.Host, error) { return c.Hosts(ctx) }, showHosts)
}

func hostShowCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "show NAME", Short: "Show a host and its exports", Args: cli.Args("NAME")}
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (api.Host, error) { return c.Host(ctx, args[0]) }, showHost)
}

func hostLimitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "limit NAME",
		Short: "Limit a host's IOPS and bandwidth",
		Long: `Limit a host's IOPS and bandwidth, across all its sessions and disks. Commands over the limit wait, and
none fails. A limit that is not given stays as it is, and 0 removes one.`,
		Example: "  iser-target host limit backup --bandwidth 200M",
		Args:    cli.Args("NAME"),
	}
	limit := addLimitFlags(cmd)
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (api.Host, error) {
		change, err := limit.change()
		if err != nil {
			return api.Host{}, err
		}
		return c.LimitHost(ctx, args[0], change)
	}, showHost)
}

func hostRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "remove NAME",
		Aliases: []string{"delete"},
		Short:   "Remove a host",
		Long:    "Remove a host, which must have no exports. Removing one that is absent is no error.",
		Args:    cli.Args("NAME"),
	}
	return withAPI(cmd, func(ctx context.Context, c *api.Client, args []string) (removal, error) {
		_, lookup := c.Host(ctx, args[0])
		return newRemoval("host "+args[0], lookup), c.RemoveHost(ctx, args[0])
	}, showRemoval)
}

func showHosts(w io.Writer, hosts []api.Host) {
	display.Row(w, "NAME", "OWNER", "INITIATORS", "NETWORKS", "CHAP USER", "LIMIT", "EXPORTS")
	for _, h := range hosts {
		display.Row(w, h.Name, h.Owner, strings.Join(h.Initiators, ", "), formatNetworks(h.Networks), h.CHAPUser, display.Limit(h.Limit), len(h.Exports))
	}
}

func showHost(w io.Writer, h api.Host) {
	display.Field(w, "name", h.Name)
	display.Field(w, "owner", string(h.Owner))
	display.Field(w, "initiators", strings.Join(h.Initiators, ", "))
	display.Field(w, "networks", formatNetworks(h.Networks))
	display.Field(w, "CHAP user", h.CHAPUser)
	display.Field(w, "mutual CHAP user", h.MutualCHAPUser)
	if h.AcceptsPreviousSecret {
		display.Field(w, "previous secret", "still accepted")
	}
	display.Field(w, "limit", display.Limit(h.Limit))
	showExportsBelow(w, h.Exports)
}

func formatNetworks(networks []netip.Prefix) string {
	if len(networks) == 0 {
		return "any"
	}
	texts := make([]string, len(networks))
	for i, network := range networks {
		texts[i] = network.String()
	}
	return strings.Join(texts, ", ")
}
