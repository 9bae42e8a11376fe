package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/target/api"
)

// hostFlags describe a host. Secrets come from files, since other users can read a command line.
type hostFlags struct {
	initiators, networks             []string
	chapFile, mutualFile             string
	previousFile, previousMutualFile string
	limit                            *limitFlags
}

func addHostFlags(cmd *cobra.Command) *hostFlags {
	f := &hostFlags{limit: addLimitFlags(cmd)}
	flags := cmd.Flags()
	flags.StringArrayVar(&f.initiators, "initiator", nil, "an initiator's `name`; may be repeated")
	flags.StringArrayVar(&f.networks, "network", nil, "admit the host only from this `network`; may be repeated")
	flags.StringVar(&f.chapFile, "chap-file", "", "require CHAP, with the user and the secret on two lines of this `file`")
	flags.StringVar(&f.mutualFile, "mutual-chap-file", "", "answer mutual CHAP with the user and the secret in this `file`")
	flags.StringVar(&f.previousFile, "previous-chap-file", "", "also accept the user and the secret in this `file`")
	flags.StringVar(&f.previousMutualFile, "previous-mutual-chap-file", "", "answer a host that proves the previous secret from this `file`")
	return f
}

// over returns the host's settings, with each one that has a flag replaced. The result has no secrets but those
// from the flags, because the server never returns any.
func (f *hostFlags) over(host api.Host) (api.HostSettings, error) {
	settings := api.HostSettings{Name: host.Name, Initiators: host.Initiators, Networks: host.Networks, Limit: f.limit.over(host.Limit)}
	if len(f.initiators) > 0 {
		settings.Initiators = splitLists(f.initiators)
	}
	if len(f.networks) > 0 {
		settings.Networks = nil
	}
	for _, text := range splitLists(f.networks) {
		network, err := config.ParseNetwork(text)
		if err != nil {
			return api.HostSettings{}, cli.Usagef("--network: %w", err)
		}
		settings.Networks = append(settings.Networks, network)
	}
	err := errors.Join(
		readCHAPFile("chap-file", f.chapFile, &settings.CHAP),
		readCHAPFile("mutual-chap-file", f.mutualFile, &settings.MutualCHAP),
		readCHAPFile("previous-chap-file", f.previousFile, &settings.PreviousCHAP),
		readCHAPFile("previous-mutual-chap-file", f.previousMutualFile, &settings.PreviousMutualCHAP))
	return settings, err
}

// splitLists keeps empty items, so that a script's unset variable is refused and does not mean "any".
func splitLists(lists []string) (items []string) {
	for _, list := range lists {
		for item := range strings.SplitSeq(list, ",") {
			items = append(items, strings.TrimSpace(item))
		}
	}
	return items
}

func readCHAPFile(flag, path string, into *api.Credentials) error {
	if path == "" {
		return nil
	}
	read, err := cli.ReadCredentials(path)
	if err != nil {
		return fmt.Errorf("--%s: %w", flag, err)
	}
	*into = api.Credentials{User: read.User, Secret: read.Secret}
	return nil
}
