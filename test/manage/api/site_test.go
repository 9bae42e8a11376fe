// Package api_test uses the management API through the real programs: over the network, beside its
// OpenAPI document, and as its guide says.
package api_test

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/goiser/goiser/internal/certtest"
	"github.com/goiser/goiser/target/api"
	"github.com/goiser/goiser/test/internal/rig"
)

const (
	adminToken  = "admin-0123456789abcdef"
	readerToken = "reader-0123456789abcdef"
	adminEntry  = "[[api.token]]\nname = 'admin'\nsecret_file = 'admin.token'\n"
	readerEntry = "[[api.token]]\nname = 'reader'\nsecret_file = 'reader.token'\nread_only = true\n"
)

// site is a server with a pool, a disk of the file's, and the API on the network.
type site struct {
	*rig.Process
	t                    *testing.T
	dir, portal, address string
	authority            *certtest.Authority
	files                certtest.Files
}

func newSite(t *testing.T) *site {
	s := &site{t: t, dir: t.TempDir(), portal: rig.FreeAddress(t), address: rig.FreeAddress(t), authority: certtest.NewAuthority(t)}
	s.files = s.authority.Server(t, net.IP(netip.MustParseAddrPort(s.address).Addr().AsSlice()))
	rig.Check(t, os.Mkdir(s.path("pool"), 0o700))
	s.write("admin.token", adminToken+"\n")
	s.write("reader.token", readerToken+"\n")
	s.configure(adminEntry + readerEntry)
	return s
}

func (s *site) start() *site {
	s.Process = rig.ServeProcess(s.t, "--config", s.path("target.toml"))
	return s
}

func (s *site) path(name string) string { return filepath.Join(s.dir, name) }

func (s *site) write(name, text string) string {
	rig.Check(s.t, os.WriteFile(s.path(name), []byte(text), 0o600))
	return s.path(name)
}

// configure writes the file, in which tail follows the [api] table.
func (s *site) configure(tail string) {
	s.write("target.toml", fmt.Sprintf(`version = 1
state_dir = 'state'
[[portal]]
listen = %q
[[pool]]
path = 'pool'
[[target]]
name = %q
[[target.disk]]
lun = 0
path = 'listed.img'
size = '1M'
create = true
[[target.allow]]
initiator = %q
[api]
listen = %q
certificate = %q
key = %q
client_ca = %q
`, s.portal, rig.TargetName, rig.InitiatorName, s.address, s.files.Certificate, s.files.Key, s.authority.File)+tail)
}

func (s *site) tlsConfig() *tls.Config { return &tls.Config{RootCAs: s.authority.Pool()} }

func (s *site) client(token string) *api.Client {
	client, err := api.Remote("https://"+s.address, token, s.tlsConfig())
	rig.Check(s.t, err)
	s.t.Cleanup(client.Close)
	return client
}

func (s *site) local(args ...string) rig.Result {
	return rig.Try(s.t, rig.Command(s.t, "iser-target", append(args, "--state-dir", s.path("state"))...))
}

func (s *site) remote(args ...string) rig.Result {
	return rig.Try(s.t, rig.Command(s.t, "iser-target", append(args, "--server", "https://"+s.address, "--ca-file", s.authority.File)...))
}
