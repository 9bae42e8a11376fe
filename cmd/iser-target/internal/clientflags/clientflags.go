// Package clientflags adds the flags with which a command picks a running server, and turns them into a
// client of its API: over the control socket, or over HTTPS with a token or a client certificate.
package clientflags

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/goiser/goiser/internal/cli"
	"github.com/goiser/goiser/internal/config"
	"github.com/goiser/goiser/target/api"
)

// tokenVariable holds the token for --server, in place of --token-file.
const tokenVariable = "ISER_TARGET_TOKEN"

// AddLocal adds the flags that pick a server on this machine. Once the flags are parsed, the returned
// function gives that server's state directory.
func AddLocal(cmd *cobra.Command) func() (string, error) {
	stateDir := cmd.Flags().String("state-dir", "", "the server's state `folder`")
	file := cmd.Flags().String("config", "", "find the server by the state_dir in this `file`")
	return func() (string, error) {
		switch {
		case *file == "":
			return cmp.Or(*stateDir, config.DefaultStateDir()), nil
		case *stateDir != "":
			return "", cli.Usagef("--config and --state-dir each pick a server; give one")
		}
		return config.StateDir(*file)
	}
}

// Add adds the flags that pick a server, on this machine or another. Once the flags are parsed, the
// returned function gives a client of that server.
func Add(cmd *cobra.Command) func() (*api.Client, error) {
	findServer := AddLocal(cmd)
	var remote remoteFlags
	flags := cmd.Flags()
	flags.StringVar(&remote.url, "server", "", "manage the server at this https `URL`, and not the one on this machine")
	flags.StringVar(&remote.tokenFile, "token-file", "", "with --server, send the token in this `file` (default: $"+tokenVariable+")")
	flags.StringVar(&remote.caFile, "ca-file", "", "with --server, trust the authorities in this PEM `file` (default: the system's)")
	flags.StringVar(&remote.certificateFile, "certificate-file", "", "with --server, present the client certificate in this PEM `file`")
	flags.StringVar(&remote.keyFile, "key-file", "", "the PEM `file` with that certificate's key (default: the certificate's file)")
	return func() (*api.Client, error) {
		switch {
		case remote.url != "" && (flags.Changed("state-dir") || flags.Changed("config")):
			return nil, cli.Usagef("--server, --config and --state-dir each pick a server; give one")
		case remote.url != "":
			return remote.client()
		case remote != remoteFlags{}:
			return nil, cli.Usagef("a token or a certificate is for a remote server; give --server too")
		}
		stateDir, err := findServer()
		if err != nil {
			return nil, err
		}
		return api.Local(stateDir), nil
	}
}

// remoteFlags say how to reach a server over the network.
type remoteFlags struct {
	url, tokenFile, caFile, certificateFile, keyFile string
}

func (f remoteFlags) client() (*api.Client, error) {
	token, err := f.token()
	if err != nil {
		return nil, err
	}
	tlsConfig, err := f.tlsConfig()
	if err != nil {
		return nil, err
	}
	client, err := api.Remote(f.url, token, tlsConfig)
	switch {
	case err != nil:
		return nil, cli.Usagef("--server: %w", err)
	case token == "" && f.certificateFile == "":
		return nil, cli.Usagef("--server needs a token or a client certificate; give --token-file, $%s or --certificate-file", tokenVariable)
	}
	return client, nil
}

func (f remoteFlags) token() (string, error) {
	if f.tokenFile == "" {
		return strings.TrimSpace(os.Getenv(tokenVariable)), nil
	}
	token, err := cli.ReadSecret(f.tokenFile)
	if err != nil {
		return "", fmt.Errorf("--token-file: %w", err)
	}
	return token, nil
}

func (f remoteFlags) tlsConfig() (*tls.Config, error) {
	tlsConfig := new(tls.Config)
	if f.caFile != "" {
		authorities, err := os.ReadFile(f.caFile)
		if err != nil {
			return nil, fmt.Errorf("--ca-file: %w", err)
		}
		tlsConfig.RootCAs = x509.NewCertPool()
		if !tlsConfig.RootCAs.AppendCertsFromPEM(authorities) {
			return nil, fmt.Errorf("--ca-file: %s has no certificate; give a file in PEM format", f.caFile)
		}
	}
	if f.certificateFile == "" {
		if f.keyFile != "" {
			return nil, cli.Usagef("--key-file is the key of a client certificate; give --certificate-file too")
		}
		return tlsConfig, nil
	}
	certificate, err := tls.LoadX509KeyPair(f.certificateFile, cmp.Or(f.keyFile, f.certificateFile))
	if err != nil {
		return nil, fmt.Errorf("--certificate-file: %w; give a certificate and, with --key-file, its key, both in PEM format", err)
	}
	// Send the certificate even if the server asks for other authorities, so that the server's refusal can say
	// what is wrong with it.
	tlsConfig.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certificate, nil }
	return tlsConfig, nil
}
