package iscsi

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"
)

// MaxNameLength is the longest iSCSI name, in bytes.
const MaxNameLength = 223

var standardName = regexp.MustCompile(
	`^(iqn\.\d{4}-(0[1-9]|1[0-2])\.[\pL\d][\pL\d.-]*(:[\pL\d.:-]*)?|eui\.[\da-f]{16}|naa\.[\da-f]{16}([\da-f]{16})?)$`)

// FoldName returns the form in which names are compared.
func FoldName(name string) string { return strings.ToLower(name) }

// CheckName refuses a name that cannot work. Many names in use break the standard's other rules.
func CheckName(name string) error {
	switch {
	case name == "":
		return errors.New("the name is empty; use one like iqn.2026-01.com.example:disk")
	case len(name) > MaxNameLength:
		return fmt.Errorf("the name has %d bytes; use at most %d", len(name), MaxNameLength)
	case !utf8.ValidString(name) || strings.ContainsFunc(name, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }):
		return fmt.Errorf("the name %q has a space or an unprintable character; remove it", name)
	}
	return nil
}

// IsStandardName reports whether a name has the iqn, eui or naa form.
func IsStandardName(name string) bool { return standardName.MatchString(FoldName(name)) }

// Transport is a way to carry iSCSI, named as in a URL.
type Transport string

// The transports.
const (
	TCP     Transport = "iscsi"    // iSCSI on TCP.
	ISER    Transport = "iser"     // iSER on an RDMA device.
	ISERTCP Transport = "iser+tcp" // iSER on the built-in iWARP provider.
)

// ParseTransport reads a transport's name, in any letter case.
func ParseTransport(name string) (Transport, error) {
	switch t := Transport(strings.ToLower(strings.TrimSpace(name))); t {
	case TCP, ISER, ISERTCP:
		return t, nil
	}
	return "", fmt.Errorf("unknown transport %q; use %s, %s or %s", name, TCP, ISER, ISERTCP)
}
