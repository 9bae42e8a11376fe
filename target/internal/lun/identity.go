package lun

import (
	"crypto/rand"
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

func (id Identity) validate() error {
	unprintable := func(r rune) bool { return r < ' ' || r > '~' }
	if strings.TrimSpace(id.Serial) == "" || len(id.Serial) > maxSerial || strings.ContainsFunc(id.Serial, unprintable) {
		return fmt.Errorf("serial number %q is not valid: use 1 to %d printable ASCII characters", id.Serial, maxSerial)
	}
	lengthOfFormat := [16]int{2: 8, 3: 8, 5: 8, 6: 16}
	if len(id.NAA) == 0 || len(id.NAA) != lengthOfFormat[id.NAA[0]>>4] {
		return fmt.Errorf("NAA \"%x\" is not valid: use 16 hex digits that start with 2, 3 or 5, or 32 that start with 6", id.NAA)
	}
	return nil
}

// newIdentity returns a random name of format 6, which initiators prefer. Its
// company ID starts with 02, marking it as locally assigned and so nobody's.
func newIdentity() Identity {
	naa := make([]byte, 16)
	rand.Read(naa)
	naa[0], naa[1] = 0x60, 0x20|naa[1]&0x0f
	return Identity{Serial: hex.EncodeToString(naa[6:]), NAA: naa}
}

const identityVersion = 1

type storedIdentity struct {
	Serial string `json:"serial"`
	NAA    string `json:"naa"`
}

func (s storedIdentity) parse() (Identity, error) {
	naa, err := hex.DecodeString(s.NAA)
	return Identity{Serial: s.Serial, NAA: naa}, err
}

func (s storedIdentity) Validate() error {
	id, err := s.parse()
	if err != nil {
		return err
	}
	return id.validate()
}

// LoadIdentity returns the identity stored at path, generating and storing one
// the first time. With no path it returns a fresh one.
func LoadIdentity(path string) (Identity, error) {
	if path == "" {
		return newIdentity(), nil
	}
	var stored storedIdentity
	err := statefile.Load(path, identityVersion, &stored)
	if errors.Is(err, fs.ErrNotExist) {
		id := newIdentity()
		stored = storedIdentity{Serial: id.Serial, NAA: hex.EncodeToString(id.NAA)}
		err = statefile.Save(path, identityVersion, stored)
	}
	if err != nil {
		return Identity{}, err
	}
	return stored.parse()
}
