package iscsi

import (
	"bytes"
	"crypto/md5"
	"crypto/rand"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/sha3"
	"crypto/subtle"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"hash"
	"strconv"
	"strings"
)

// Credentials are a CHAP name and its secret. The zero value means none.
type Credentials struct {
	User   string
	Secret string
}

// String hides the secret from every fmt verb that would print it.
func (c Credentials) String() string { return c.User }

// GoString hides the secret from %#v.
func (c Credentials) GoString() string { return strconv.Quote(c.User) }

// CheckCredentials refuses the initiator's and the target's credentials if they cannot work, or
// would let a peer authenticate by reflection.
func CheckCredentials(initiator, target Credentials) error {
	for _, c := range []Credentials{initiator, target} {
		if (c.User == "") != (c.Secret == "") {
			return errors.New("CHAP needs both a user name and a secret; give the missing one")
		}
		if strings.ContainsRune(c.User, 0) || len(c.User) > maxCHAPName {
			return errors.New("a CHAP user name has a NUL or more than 255 bytes; choose another")
		}
	}
	switch {
	case target.User == "":
	case initiator.User == "":
		return errors.New("mutual CHAP needs the initiator's credentials too; give both pairs")
	case initiator.Secret == target.Secret:
		return errors.New("mutual CHAP is unsafe with the same secret in both directions; change one")
	}
	return nil
}

// Algorithm is a CHAP hash, by its number on the wire.
type Algorithm string

// The algorithms.
const (
	MD5     Algorithm = "5"
	SHA1    Algorithm = "6"
	SHA256  Algorithm = "7"
	SHA3256 Algorithm = "8"
)

const (
	maxCHAPName  = 255
	maxCHAPValue = 1024
)

// Known reports whether the algorithm is implemented.
func (a Algorithm) Known() bool { return a.hash() != nil }

func (a Algorithm) hash() hash.Hash {
	switch a {
	case MD5:
		return md5.New()
	case SHA1:
		return sha1.New()
	case SHA256:
		return sha256.New()
	case SHA3256:
		return sha3.New256()
	}
	return nil
}

// Challenge is what one side asks the other to hash with its secret.
type Challenge struct {
	algorithm  Algorithm
	identifier byte
	value      []byte
}

// NewChallenge makes a random challenge for a known algorithm, and adds it to the text.
func NewChallenge(algorithm Algorithm, to *Text) *Challenge {
	random := make([]byte, 1+algorithm.hash().Size())
	_, _ = rand.Read(random) // It never fails.
	c := &Challenge{algorithm: algorithm, identifier: random[0], value: random[1:]}
	to.Add(KeyCHAPIdentifier, strconv.Itoa(int(c.identifier)))
	to.Add(KeyCHAPChallenge, formatBinary(c.value))
	return c
}

// TakeChallenge removes the peer's challenge from the text. It returns nil if there is none.
func TakeChallenge(algorithm Algorithm, from *Text) (*Challenge, error) {
	identifierText, hasIdentifier := from.Take(KeyCHAPIdentifier)
	valueText, hasValue := from.Take(KeyCHAPChallenge)
	if !hasIdentifier && !hasValue {
		return nil, nil
	}
	identifier, identifierOK := keySpec{most: 255}.parse(identifierText)
	value, valueOK := parseBinary(valueText)
	if !identifierOK || !valueOK {
		return nil, Violation("the CHAP challenge is incomplete or malformed")
	}
	return &Challenge{algorithm: algorithm, identifier: byte(identifier), value: value}, nil
}

// Algorithm returns the hash that the challenge is for.
func (c *Challenge) Algorithm() Algorithm { return c.algorithm }

// Reflects reports whether the peer has sent our own challenge back, to have us answer it.
func (c *Challenge) Reflects(ours *Challenge) bool { return bytes.Equal(c.value, ours.value) }

// Answer adds the proof of the credentials to the text.
func (c *Challenge) Answer(credentials Credentials, to *Text) {
	to.Add(KeyCHAPName, credentials.User)
	to.Add(KeyCHAPResponse, formatBinary(c.response(credentials.Secret)))
}

// Verify reports, in constant time, whether a peer's CHAP_N and CHAP_R prove the credentials.
func (c *Challenge) Verify(credentials Credentials, name, response string) bool {
	proof, _ := parseBinary(response)
	return subtle.ConstantTimeCompare(proof, c.response(credentials.Secret))&
		subtle.ConstantTimeCompare([]byte(name), []byte(credentials.User)) == 1
}

func (c *Challenge) response(secret string) []byte {
	h := c.algorithm.hash()
	h.Write([]byte{c.identifier})
	h.Write([]byte(secret))
	h.Write(c.value)
	return h.Sum(nil)
}

func formatBinary(value []byte) string { return "0x" + hex.EncodeToString(value) }

func parseBinary(text string) ([]byte, bool) {
	const prefixLength = 2
	if len(text) <= prefixLength {
		return nil, false
	}
	var value []byte
	var err error
	switch digits := text[prefixLength:]; strings.ToLower(text[:prefixLength]) {
	case "0x":
		value, err = hex.DecodeString(strings.Repeat("0", len(digits)%2) + digits)
	case "0b":
		value, err = base64.RawStdEncoding.DecodeString(strings.TrimRight(digits, "="))
	}
	if err != nil || len(value) == 0 || len(value) > maxCHAPValue {
		return nil, false
	}
	return value, true
}
