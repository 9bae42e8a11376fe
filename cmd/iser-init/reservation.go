package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/reservation"
)

// reservationVerb is a subcommand of reservation.
type reservationVerb struct {
	name, short string
	flags       []string
}

func reservationCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "reservation",
		Short: "Show and change a disk's persistent reservations",
		Long: `Show and change a disk's persistent reservations.

A registration belongs to an initiator name and an ISID. With a URL, every change therefore needs
--isid, and so does any command that is to use the disk under that registration. With an attached
DEVICE, the commands go through its own sessions, and register all of them. Keys are hexadecimal.`,
	}
	for _, verb := range []reservationVerb{
		{"status", "Show the registered keys and the reservation", []string{"json"}},
		{"register", "Register a key, in place of any earlier one", []string{"key", "persist"}},
		{"unregister", "Remove our registration, and any reservation that only it holds", []string{"persist"}},
		{"reserve", "Take the reservation", []string{"key", "type"}},
		{"release", "Give the reservation up, and stay registered", []string{"key"}},
		{"preempt", "Remove another key, and take the reservation if it was the holder", []string{"key", "victim", "type", "abort"}},
		{"clear", "Remove the reservation and everybody's registrations", []string{"key"}},
	} {
		cmd.AddCommand(verb.command())
	}
	return cmd
}

func (v reservationVerb) command() *cobra.Command {
	var conn connection
	var wantJSON bool
	request := reservation.Request{Verb: v.name, Type: reservation.Type(initiator.WriteExclusiveRegistrantsOnly)}
	cmd := &cobra.Command{
		Use:   v.name + " URL|DEVICE",
		Short: v.short,
		Args:  cli.Args("URL or DEVICE"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if slices.Contains(v.flags, "key") && request.Key == 0 {
				return cli.Usagef("%s needs --key, and not zero; give ours, like --key 0xa1", v.name)
			}
			if v.name == "preempt" && !cmd.Flags().Changed("victim") {
				return cli.Usagef("preempt needs --victim; `iser-init reservation status` lists the keys")
			}
			report, err := sendReservation(cmd.Context(), request, args[0], &conn)
			switch {
			case err != nil || report == nil:
				return err
			case wantJSON:
				return cli.WriteJSON(cmd.OutOrStdout(), report)
			}
			_, err = fmt.Fprint(cmd.OutOrStdout(), describeReservations(report))
			return err
		},
	}
	flags := cmd.Flags()
	for _, name := range v.flags {
		switch name {
		case "json":
			flags.BoolVar(&wantJSON, name, false, "print JSON")
		case "key":
			flags.Var(&request.Key, name, "our key")
		case "victim":
			flags.Var(&request.Victim, name, "the key to remove")
		case "type":
			flags.Var(&request.Type, name, "write-exclusive or exclusive-access, alone or with -registrants-only or -all-registrants")
		case "persist":
			flags.BoolVar(&request.Persist, name, false, "keep the disk's reservations through a restart of the target (APTPL); the latest setting counts for all")
		case "abort":
			flags.BoolVar(&request.Abort, name, false, "also end the victim's commands before returning")
		}
	}
	conn.addFlags(cmd, oneShotFailAfter)
	return cmd
}

// sendReservation runs a request on the disk that the user named.
func sendReservation(ctx context.Context, r reservation.Request, name string, conn *connection) (*reservation.Report, error) {
	if !urlStart.MatchString(name) {
		if conn.isid != (isid{}) || conn.name != "" {
			return nil, cli.Usagef("an attached disk has its own ISID and initiator name; drop those flags, or give a URL")
		}
		a, err := findAttachment(name)
		if err != nil {
			return nil, err
		}
		return a.Reservation(ctx, r, time.Duration(conn.failAfter))
	}
	if r.Verb != "status" && conn.isid == (isid{}) {
		return nil, cli.Usagef("a registration belongs to an ISID; pick one, like --isid 800000000001, and give it to every command")
	}
	disk, err := conn.dial(ctx, name)
	if err != nil {
		return nil, err
	}
	defer disk.Close()
	return r.Run(ctx, disk.Reservations())
}

func describeReservations(r *reservation.Report) string {
	held := "not reserved"
	if r.Type != 0 {
		held = "reserved " + r.Type.String()
	}
	if r.Persists {
		held += ", persistent"
	}
	text := fmt.Sprintf("%s, generation %d\n", held, r.Generation)
	for _, entry := range r.Registrations {
		role := "registered"
		if entry.Holder {
			role = "holder"
		}
		text += strings.TrimSpace(fmt.Sprintf("%-18v  %-10s  %s", entry.Key, role, cli.Printable(entry.Initiator))) + "\n"
	}
	return text
}
