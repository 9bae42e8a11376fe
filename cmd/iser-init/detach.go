package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/initiator/attach"
	"github.com/goiser/goiser/internal/cli"
)

func detachCommand() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:   "detach DEVICE",
		Short: "Remove an attached disk's block device",
		Long: `Remove an attached disk's block device, or the orphan that a dead server has left.

DEVICE is the device, its link or the attachment's name. One that is detached already is no error.`,
		Args: cli.Args("DEVICE"),
		RunE: func(cmd *cobra.Command, args []string) error {
			a, err := findAttachment(args[0])
			if err != nil && attach.IsVacant(args[0]) {
				return nil
			} else if err != nil {
				return err
			}
			warning, err := a.Detach(cmd.Context(), force)
			if warning != "" {
				fmt.Fprintln(cmd.ErrOrStderr(), "detached, but", cli.Printable(warning))
			}
			if err != nil && !force && cmd.Context().Err() == nil {
				return fmt.Errorf("%w; see to that, or use --force", err)
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&force, "force", false, "detach even if it is in use or its target is gone; what cannot be written in a few seconds is lost")
	return cmd
}

// findAttachment takes a device, any link to it, or a name.
func findAttachment(what string) (*attach.Attachment, error) {
	if strings.Contains(what, "://") || strings.Contains(what, "%") { // Quoting it could show a secret.
		return nil, cli.Usagef("that is not the name of a device; iser-init list shows them")
	}
	return attachments().Find(what)
}
