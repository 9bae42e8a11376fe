package iscsi

import (
	"encoding/hex"
	"errors"
	"strings"
)

// ParseISID reads an initiator's session identifier in hexadecimal. It may have 0x and colons.
func ParseISID(text string) (isid [6]byte, err error) {
	digits := strings.TrimPrefix(strings.ToLower(strings.ReplaceAll(text, ":", "")), "0x")
	raw, err := hex.DecodeString(digits)
	if err != nil || len(raw) != len(isid) || [6]byte(raw) == [6]byte{} {
		return isid, errors.New("an ISID is 12 hex digits, not all zero, like 800000000001")
	}
	return [6]byte(raw), nil
}
