package main

import (
	"cmp"
	"context"
	"path/filepath"
	"strings"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"

	"github.com/goiser/goiser/csi/internal/node"
	"github.com/goiser/goiser/csi/internal/plugin"
	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/initiator/attach"
	"github.com/goiser/goiser/internal/cli"
)

const deviceVerb = "serve-device"

func nodeCommand(logLevel *string) *cobra.Command {
	var config node.Config
	var endpoint, kubeletDir string
	cmd := &cobra.Command{
		Use:   "node",
		Short: "Attach and mount volumes, for the kubelet",
		Args:  cli.Args(),
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if config.Name == "" {
				return cli.Usagef("the node needs --node-name")
			}
			if config.Logger, err = cli.NewLogger(*logLevel); err != nil {
				return err
			}
			config.ServerArgs = []string{deviceVerb, "--log-level", *logLevel}
			if endpoint != "" {
				return runNode(cmd.Context(), config, strings.TrimPrefix(endpoint, "unix://"), "")
			}
			return runNode(cmd.Context(), config, filepath.Join(kubeletDir, "plugins", plugin.Name, "csi.sock"), kubeletDir)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&config.Name, "node-name", "", "this node's `name` in Kubernetes")
	flags.StringVar(&config.StateDir, "state-dir", "/var/lib/goiser-csi", "keep the node's key and records in this `folder`, which must outlive the pod")
	flags.StringVar((*string)(&config.Frontend), "frontend", "", "the kernel's `driver`, ublk or loop (default: ublk if it works)")
	flags.StringVar(&kubeletDir, "kubelet-dir", "/var/lib/kubelet", "register with the kubelet that has this `folder`")
	flags.StringVar(&endpoint, "endpoint", "", "answer on this `socket` instead, and register with no kubelet")
	cmd.MarkFlagsMutuallyExclusive("kubelet-dir", "endpoint")
	return cmd
}

// runNode leaves the devices as they are when it ends, for the next process to resume.
func runNode(ctx context.Context, config node.Config, socket, kubeletDir string) error {
	n, err := node.New(config)
	if err != nil {
		return err
	}
	p, err := plugin.Listen(socket, config.Logger)
	if err != nil {
		return err
	}
	csi.RegisterNodeServer(p, n)

	// Keep resuming devices after a signal, because a call that is still running may be waiting for one.
	keeping, stopKeeping := context.WithCancel(context.WithoutCancel(ctx))
	ctx, stop := context.WithCancel(ctx)
	var running sync.WaitGroup
	var registerErr error
	running.Go(func() { n.KeepDevices(keeping) })
	if kubeletDir != "" {
		running.Go(func() {
			defer stop()
			registerErr = plugin.Register(ctx, kubeletDir, socket, config.Logger)
		})
	}
	err = p.Serve(ctx)
	stop()
	stopKeeping()
	running.Wait()
	return cmp.Or(registerErr, err)
}

func deviceCommand(logLevel *string) *cobra.Command {
	return &cobra.Command{
		Use:    deviceVerb + " NAME",
		Short:  "Serve one device for the node",
		Hidden: true,
		Args:   cli.Args("NAME"),
		RunE: func(cmd *cobra.Command, _ []string) error {
			logger, err := cli.NewLogger(*logLevel)
			if err != nil {
				return err
			}
			return attach.ServeStarted(cmd.Context(), func(options *initiator.Options) { options.Logger = logger })
		},
	}
}
