// Package nodekey gives each node CHAP secrets that never pass through Kubernetes.
//
// A node keeps an X25519 key, and its CSI node ID carries the public half. When the controller first
// publishes a volume to it, the controller makes a key of its own, derives the secrets from the two, and
// gives them to the target. The CHAP user name is the public half of the controller's key, so the node can
// derive the same secrets from that name. The controller keeps neither its key nor the secrets.
package nodekey

import (
	"crypto/ecdh"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/goiser/goiser/csi/internal/volume"
	"github.com/goiser/goiser/internal/statefile"
	"github.com/goiser/goiser/target/api"
)

const (
	keyVersion = 1

	maxNodeName = 60
	// hashDigits is how much of a hash tells two nodes of one name apart, or two long names.
	hashDigits = 16
	secretSize = 24

	initiatorPrefix = "iqn.2026-01.io.github.goiser:"
	hostPrefix      = "k8s-"
)

var nodeName = regexp.MustCompile(`^[a-z0-9][a-z0-9.-]*$`)

// ID is a node as anyone may know it.
type ID struct {
	name string
	key  *ecdh.PublicKey
}

// ParseID reads a CSI node ID.
func ParseID(text string) (ID, error) {
	name, encoded, _ := strings.Cut(text, "/")
	key, err := parseKey(encoded)
	if err != nil || !nodeName.MatchString(name) || len(name) > maxNodeName {
		return ID{}, fmt.Errorf("%.300q is not the ID of a node that runs this driver; see kubectl get csinodes -o yaml", text)
	}
	return ID{name, key}, nil
}

// String returns the CSI node ID.
func (id ID) String() string { return id.name + "/" + formatKey(id.key) }

// Host returns the node's name at the target. It depends on the key, so a node that claims
// another's name still gets none of that one's volumes.
func (id ID) Host() string { return hostPrefix + id.name + "-" + hash(id.String()) }

// InitiatorName returns the name under which the node logs in.
func (id ID) InitiatorName() string { return initiatorPrefix + id.Host() }

// SharesNameWith reports whether a host is this node, with this key or with an earlier one.
func (id ID) SharesNameWith(host string) bool {
	digits, ok := strings.CutPrefix(host, hostPrefix+id.name+"-")
	return ok && len(digits) == hashDigits
}

// IsNode reports whether a host of the target is a Kubernetes node.
func IsNode(host string) bool { return strings.HasPrefix(host, hostPrefix) }

// NewHost describes the node to the target, with new secrets.
func (id ID) NewHost() (api.HostSettings, error) {
	ours, err := ecdh.X25519().GenerateKey(rand.Reader)
	if err != nil {
		return api.HostSettings{}, err
	}
	host := api.HostSettings{Name: id.Host(), Initiators: []string{id.InitiatorName()}}
	host.CHAP, host.MutualCHAP, err = derive(ours, id.key, id, formatKey(ours.PublicKey()))
	return host, err
}

// Key is a node with its private key.
type Key struct {
	ID
	private *ecdh.PrivateKey
}

type storedKey struct {
	X25519 []byte `json:"x25519"`
}

func (s storedKey) Validate() error {
	_, err := ecdh.X25519().NewPrivateKey(s.X25519)
	return err
}

// Load returns the key in a state directory, and makes one if there is none.
func Load(stateDir, name string) (Key, error) {
	if !nodeName.MatchString(name) {
		return Key{}, fmt.Errorf("%q is not the name of a Kubernetes node; give the one in kubectl get nodes", name)
	}
	if len(name) > maxNodeName {
		name = name[:maxNodeName-hashDigits] + hash(name)
	}
	var stored storedKey
	path := filepath.Join(stateDir, "node-key.json")
	err := statefile.Load(path, keyVersion, &stored)
	if errors.Is(err, fs.ErrNotExist) {
		var fresh *ecdh.PrivateKey
		if fresh, err = ecdh.X25519().GenerateKey(rand.Reader); err != nil {
			return Key{}, err
		}
		stored.X25519 = fresh.Bytes()
		err = statefile.Save(path, keyVersion, stored)
	}
	if err != nil {
		return Key{}, err
	}
	private, err := ecdh.X25519().NewPrivateKey(stored.X25519)
	if err != nil {
		return Key{}, err
	}
	return Key{ID{name, private.PublicKey()}, private}, nil
}

// Credentials returns what the node proves and what the target proves, given the node's CHAP user name.
func (k Key) Credentials(user string) (chap, mutual api.Credentials, err error) {
	theirs, err := parseKey(user)
	if err != nil {
		return chap, mutual, fmt.Errorf("the CHAP user of the host %s was not set by this driver; remove that host at the target, and it is made anew", k.Host())
	}
	return derive(k.private, theirs, k.ID, user)
}

func derive(ours *ecdh.PrivateKey, theirs *ecdh.PublicKey, node ID, user string) (chap, mutual api.Credentials, err error) {
	shared, err := ours.ECDH(theirs)
	if err != nil {
		return chap, mutual, err
	}
	secrets, err := hkdf.Key(sha256.New, shared, nil, "goiser CSI CHAP "+node.String()+" "+user, 2*secretSize)
	if err != nil {
		return chap, mutual, err
	}
	chap = api.Credentials{User: user, Secret: hex.EncodeToString(secrets[:secretSize])}
	mutual = api.Credentials{User: "iser-target", Secret: hex.EncodeToString(secrets[secretSize:])}
	return chap, mutual, nil
}

func formatKey(key *ecdh.PublicKey) string { return base64.RawURLEncoding.EncodeToString(key.Bytes()) }

func parseKey(text string) (*ecdh.PublicKey, error) {
	raw, err := base64.RawURLEncoding.DecodeString(text)
	if err != nil {
		return nil, err
	}
	return ecdh.X25519().NewPublicKey(raw)
}

func hash(text string) string { return volume.Hash(text)[:hashDigits] }
