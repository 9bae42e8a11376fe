package main

import (
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/goiser/goiser/initiator"
)

// isid is the value of --isid.
type isid [6]byte

func (*isid) Type() string { return "hex" }

func (i *isid) String() string {
	if *i == (isid{}) {
		return ""
	}
	return hex.EncodeToString(i[:])
}

func (i *isid) Set(text string) error {
	digits := strings.TrimPrefix(strings.ToLower(strings.ReplaceAll(text, ":", "")), "0x")
	raw, err := hex.DecodeString(digits)
	if err != nil || len(raw) != len(i) || isid(raw) == (isid{}) {
		return errors.New("an ISID is 12 hex digits, not all zero, like 800000000001")
	}
	*i = isid(raw)
	return nil
}

// patience is the value of --fail-after and --fence-after.
type patience time.Duration

func (*patience) Type() string { return "duration" }

func (p *patience) String() string {
	if time.Duration(*p) == initiator.Forever {
		return "never"
	}
	return time.Duration(*p).String()
}

func (p *patience) Set(text string) error {
	if strings.EqualFold(text, "never") {
		*p = patience(initiator.Forever)
		return nil
	}
	duration, err := time.ParseDuration(text)
	if err != nil || duration <= 0 {
		return errors.New("use a time above zero, like 30s or 2m, or the word never")
	}
	*p = patience(duration)
	return nil
}

// reservationKey is hexadecimal, as in sg_persist, and a string in JSON, whose numbers are too short.
type reservationKey uint64

func (*reservationKey) Type() string                      { return "hex" }
func (k reservationKey) MarshalText() ([]byte, error)     { return []byte(k.String()), nil } //nolint:unparam // encoding.TextMarshaler
func (k *reservationKey) UnmarshalText(text []byte) error { return k.Set(string(text)) }

func (k reservationKey) String() string {
	if k == 0 {
		return "0"
	}
	return fmt.Sprintf("%#x", uint64(k))
}

func (k *reservationKey) Set(text string) error {
	key, err := strconv.ParseUint(strings.TrimPrefix(strings.ToLower(text), "0x"), 16, 64)
	if err != nil {
		return errors.New("a key is up to 16 hex digits, like 0xa1")
	}
	*k = reservationKey(key)
	return nil
}

// reservationType goes by its name, or by its number as in sg_persist.
type reservationType initiator.ReservationType

func (*reservationType) Type() string                      { return "type" }
func (t reservationType) String() string                   { return initiator.ReservationType(t).String() }
func (t reservationType) MarshalText() ([]byte, error)     { return []byte(t.String()), nil } //nolint:unparam // encoding.TextMarshaler
func (t *reservationType) UnmarshalText(text []byte) error { return t.Set(string(text)) }

func (t *reservationType) Set(text string) error {
	for kind := initiator.WriteExclusive; kind <= initiator.ExclusiveAccessAllRegistrants; kind++ {
		if kind.Valid() && (strings.EqualFold(text, kind.String()) || text == strconv.Itoa(int(kind))) {
			*t = reservationType(kind)
			return nil
		}
	}
	return errors.New("use write-exclusive or exclusive-access, alone or with -registrants-only or -all-registrants")
}
