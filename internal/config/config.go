// Package config reads and checks the configuration of iser-target. Get a [Config] from a file, from flags or from
// an import, and call [Config.Plan] to check it and learn what to open and serve. [Load] does both steps for a
// file.
package config

import (
	"io"

	"github.com/BurntSushi/toml"
)

// Version is the version of the file format.
const Version = 1

// Anyone is the initiator of a rule that matches every name.
const Anyone = "any"

// DefaultListen is the address of the portal when none is given.
const DefaultListen = "127.0.0.1:3260"

// Config holds values as they were written. docs/configuration.md describes the keys.
type Config struct {
	Version   int         `toml:"version"`
	StateDir  string      `toml:"state_dir,omitempty"`
	Metrics   string      `toml:"metrics,omitempty"`
	Pprof     bool        `toml:"pprof,omitempty"`
	CPUs      []int       `toml:"cpus,omitempty"`
	HugePages bool        `toml:"huge_pages,omitempty"`
	Polling   string      `toml:"polling,omitempty"`
	Discovery Auth        `toml:"discovery,omitempty"`
	API       APIEntry    `toml:"api,omitempty"`
	Portals   []Portal    `toml:"portal,omitempty"`
	Pools     []PoolEntry `toml:"pool,omitempty"`
	Targets   []Target    `toml:"target,omitempty"`
}

// Portal is an address to listen on.
type Portal struct {
	Listen     string   `toml:"listen"`
	Transports []string `toml:"transports,omitempty"`
	Advertise  string   `toml:"advertise,omitempty"`
}

// PoolEntry is a [Pool] as it was written.
type PoolEntry struct {
	Name string `toml:"name,omitempty"`
	// Path is a folder, rbd:POOL or rbd:POOL/NAMESPACE.
	Path        string `toml:"path"`
	Direct      bool   `toml:"direct,omitempty"`
	CephConfig  string `toml:"ceph_config,omitempty"`
	CephUser    string `toml:"ceph_user,omitempty"`
	CephKeyring string `toml:"ceph_keyring,omitempty"`
}

// APIEntry is an [API] as it was written.
type APIEntry struct {
	Listen      string       `toml:"listen,omitempty"`
	Certificate string       `toml:"certificate,omitempty"`
	Key         string       `toml:"key,omitempty"`
	ClientCA    string       `toml:"client_ca,omitempty"`
	Tokens      []TokenEntry `toml:"token,omitempty"`
}

// TokenEntry is a [Token] as it was written.
type TokenEntry struct {
	Name       string `toml:"name"`
	Secret     string `toml:"secret,omitempty"`
	SecretFile string `toml:"secret_file,omitempty"`
	ReadOnly   bool   `toml:"read_only,omitempty"`
}

// Target is a named set of disks, and who may use them.
type Target struct {
	Name     string `toml:"name"`
	Redirect string `toml:"redirect,omitempty"`
	// Exports marks the target under which the pools' disks appear. If it is nil and the server has pools and only
	// this target, the target is marked anyway.
	Exports *bool  `toml:"exports"`
	Disks   []Disk `toml:"disk,omitempty"`
	Allow   []Rule `toml:"allow,omitempty"`
}

// Disk is a logical unit.
type Disk struct {
	LUN               *int   `toml:"lun"`
	Path              string `toml:"path"`
	Size              string `toml:"size,omitempty"`
	Create            bool   `toml:"create,omitempty"`
	AllowShrink       bool   `toml:"allow_shrink,omitempty"`
	ReadOnly          bool   `toml:"read_only,omitempty"`
	Direct            bool   `toml:"direct,omitempty"`
	BlockSize         string `toml:"block_size,omitempty"`
	PhysicalBlockSize string `toml:"physical_block_size,omitempty"`
	Format            string `toml:"format,omitempty"`
	Serial            string `toml:"serial,omitempty"`
	NAA               string `toml:"naa,omitempty"`
	CephConfig        string `toml:"ceph_config,omitempty"`
	CephUser          string `toml:"ceph_user,omitempty"`
	CephKeyring       string `toml:"ceph_keyring,omitempty"`
	Limit
}

// Limit bounds the rate of I/O. Zero is no bound.
type Limit struct {
	IOPS int `toml:"iops,omitzero"`
	// Bandwidth is a size per second, such as 100M.
	Bandwidth string `toml:"bandwidth,omitempty"`
}

// Rule admits initiators to a target.
type Rule struct {
	Initiator string `toml:"initiator,omitempty"`
	Network   string `toml:"network,omitempty"`
	Auth
	// The previous secrets are those of the same users, and still work while the secrets are being changed.
	PreviousSecret           string `toml:"previous_secret,omitempty"`
	PreviousSecretFile       string `toml:"previous_secret_file,omitempty"`
	PreviousMutualSecret     string `toml:"previous_mutual_secret,omitempty"`
	PreviousMutualSecretFile string `toml:"previous_mutual_secret_file,omitempty"`
	// LUNs has entries "N", or "SEEN=N" to show LUN N under another number. Nil means all.
	LUNs     []string `toml:"luns"`
	ReadOnly bool     `toml:"read_only,omitempty"`
	// ReadOnlyLUNs lists LUNs by the numbers under which the initiator sees them.
	ReadOnlyLUNs []string `toml:"read_only_luns,omitempty"`
	Limit
}

// Auth is the CHAP credentials of an initiator, and those with which the target answers it.
type Auth struct {
	User             string `toml:"user,omitempty"`
	Secret           string `toml:"secret,omitempty"`
	SecretFile       string `toml:"secret_file,omitempty"`
	MutualUser       string `toml:"mutual_user,omitempty"`
	MutualSecret     string `toml:"mutual_secret,omitempty"`
	MutualSecretFile string `toml:"mutual_secret_file,omitempty"`
}

// Auths returns every set of credentials in the configuration.
func (c *Config) Auths() []*Auth {
	auths := []*Auth{&c.Discovery}
	for _, target := range c.Targets {
		for i := range target.Allow {
			auths = append(auths, &target.Allow[i].Auth)
		}
	}
	return auths
}

// holdsSecrets reports whether any secret is written in the configuration itself.
func (c *Config) holdsSecrets() bool {
	for _, target := range c.Targets {
		for _, rule := range target.Allow {
			if rule.Secret+rule.MutualSecret+rule.PreviousSecret+rule.PreviousMutualSecret != "" {
				return true
			}
		}
	}
	for _, token := range c.API.Tokens {
		if token.Secret != "" {
			return true
		}
	}
	return c.Discovery.Secret+c.Discovery.MutualSecret != ""
}

// Write writes the configuration as TOML.
func (c *Config) Write(w io.Writer) error { return toml.NewEncoder(w).Encode(c) }
