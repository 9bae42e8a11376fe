package main

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"

	"github.com/goiser/goiser/csi/internal/controller"
	"github.com/goiser/goiser/csi/internal/plugin"
	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/target/api"
)

func controllerCommand(logLevel *string) *cobra.Command {
	var endpoint, server, tokenFile, caFile string
	cmd := &cobra.Command{
		Use:   "controller",
		Short: "Create, publish, grow and snapshot volumes, for the CSI sidecars",
		Args:  cli.Args(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			if server == "" || tokenFile == "" {
				return cli.Usagef("the controller needs --server and --token-file")
			}
			logger, err := cli.NewLogger(*logLevel)
			if err != nil {
				return err
			}
			target, err := connect(server, tokenFile, caFile)
			if err != nil {
				return err
			}
			p, err := plugin.Listen(strings.TrimPrefix(endpoint, "unix://"), logger)
			if err != nil {
				return err
			}
			csi.RegisterControllerServer(p, controller.New(target))
			return p.Serve(cmd.Context())
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&endpoint, "endpoint", "/csi/csi.sock", "answer the sidecars on this `socket`")
	flags.StringVar(&server, "server", "", "the `URL` of the target's management API")
	flags.StringVar(&tokenFile, "token-file", "", "`file` with a token for that API")
	flags.StringVar(&caFile, "ca-file", "", "`file` with the certificate to trust it by (default: the system's)")
	return cmd
}

func connect(server, tokenFile, caFile string) (*api.Client, error) {
	token, err := cli.ReadSecret(tokenFile)
	if err != nil {
		return nil, fmt.Errorf("--token-file: %w", err)
	}
	config := &tls.Config{}
	if caFile != "" {
		pem, err := os.ReadFile(caFile)
		if err != nil {
			return nil, fmt.Errorf("--ca-file: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("--ca-file: %s has no certificate; give one in PEM", caFile)
		}
	}
	return api.Remote(server, token, config)
}
