package lun

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/goiser/goiser/internal/statefile"
)

// Identity is how initiators recognise a disk, on any path and after a restart.
type Identity struct {
	// Serial is the unit serial number, in printable ASCII.
	Serial string
	// NAA is the world wide name: 8 bytes of format 2, 3 or 5, or 16 of format 6.
	NAA []byte
}

// maxSerial is what fits, after the vendor, in a designator of 255 bytes.
const maxSerial = 255 - len(vendor)

func (id Identity) validate() error { return cmp.Or(CheckSerial(id.Serial), CheckNAA(id.NAA)) }

// CheckSerial refuses what cannot be a unit serial number.
func CheckSerial(serial string) error {
	unprintable := func(r rune) bool { return r < ' ' || r > '~' }
	if strings.TrimSpace(serial) == "" || len(serial) > maxSerial || strings.ContainsFunc(serial, unprintable) {
		return fmt.Errorf("serial number %q is not valid: use 1 to %d printable ASCII characters", serial, maxSerial)
	}
	return nil
}

// CheckNAA refuses what cannot be a world wide name.
func CheckNAA(naa []byte) error {
	lengthOfFormat := [16]int{2: 8, 3: 8, 5: 8, 6: 16}
	if len(naa) == 0 || len(naa) != lengthOfFormat[naa[0]>>4] {
		return fmt.Errorf("NAA \"%x\" is not valid: use 16 hex digits that start with 2, 3 or 5, or 32 that start with 6", naa)
	}
	return nil
}

func newIdentity() Identity { return identityOf(rand.Text()) }

// identityOf derives a name of format 6, which initiators prefer. Its company ID
// starts with 02, marking it as locally assigned and so nobody's.
func identityOf(id string) Identity {
	sum := sha256.Sum256([]byte(id))
	naa := sum[:16]
	naa[0], naa[1] = 0x60, 0x20|naa[1]&0x0f
	return Identity{Serial: hex.EncodeToString(naa[6:]), NAA: naa}
}

// Defaults are what a disk shows unless its configuration says otherwise. They are decided once, and
// kept in its identity file.
type Defaults struct {
	Identity
	// BlockSize is zero until the disk has had a backend.
	BlockSize int
}

// NewDefaults returns a fresh identity, with no block size yet.
func NewDefaults() Defaults { return Defaults{Identity: newIdentity()} }

// A disk with blocks of 512 bytes is still stored in version 1, which earlier programs can read.
const (
	plainIdentityVersion = 1
	identityVersion      = 2
)

type storedIdentity struct {
	Serial string `json:"serial"`
	NAA    string `json:"naa"`
	// BlockSize is missing in version 1, where it is always DefaultBlockSize.
	BlockSize *int `json:"block_size,omitempty"`
}

func (s storedIdentity) parse() (Defaults, error) {
	naa, err := hex.DecodeString(s.NAA)
	d := Defaults{Identity{Serial: s.Serial, NAA: naa}, DefaultBlockSize}
	if s.BlockSize != nil {
		d.BlockSize = *s.BlockSize
	}
	return d, err
}

func (s storedIdentity) Validate() error {
	d, err := s.parse()
	if err == nil && d.BlockSize != 0 {
		err = CheckBlockSize(d.BlockSize)
	}
	return cmp.Or(err, d.validate())
}

// LoadDefaults reads an identity file. A missing one gives an error that is fs.ErrNotExist.
func LoadDefaults(path string) (Defaults, error) {
	var stored storedIdentity
	if err := statefile.Load(path, identityVersion, &stored); err != nil {
		return Defaults{}, err
	}
	return stored.parse()
}

// Save writes an identity file durably.
func (d Defaults) Save(path string) error {
	version, stored := plainIdentityVersion, storedIdentity{Serial: d.Serial, NAA: hex.EncodeToString(d.NAA)}
	if d.BlockSize != DefaultBlockSize {
		version, stored.BlockSize = identityVersion, &d.BlockSize
	}
	return statefile.Save(path, version, stored)
}

// LoadIdentity returns the identity stored at path, generating and storing one
// the first time. With no path it returns a fresh one.
func LoadIdentity(path string) (Identity, error) {
	if path == "" {
		return newIdentity(), nil
	}
	d, err := LoadDefaults(path)
	if errors.Is(err, fs.ErrNotExist) {
		d = Defaults{newIdentity(), DefaultBlockSize}
		err = d.Save(path)
	}
	if err != nil {
		return Identity{}, err
	}
	return d.Identity, nil
}
