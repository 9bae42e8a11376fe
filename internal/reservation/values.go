package reservation

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/goiser/goiser/initiator"
)

// Key is a reservation key. It is written in hexadecimal, as in sg_persist, and is a string in JSON, whose
// numbers cannot carry 64 bits.
type Key uint64

// Type implements pflag.Value.
func (*Key) Type() string { return "hex" }

// MarshalText implements encoding.TextMarshaler.
func (k Key) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (k *Key) UnmarshalText(text []byte) error { return k.Set(string(text)) }

func (k Key) String() string {
	if k == 0 {
		return "0"
	}
	return fmt.Sprintf("%#x", uint64(k))
}

// Set implements pflag.Value.
func (k *Key) Set(text string) error {
	key, err := strconv.ParseUint(strings.TrimPrefix(strings.ToLower(text), "0x"), 16, 64)
	if err != nil {
		return errors.New("a key is up to 16 hex digits, like 0xa1")
	}
	*k = Key(key)
	return nil
}

// Type is a reservation type. It is written as its name, or as its number as in sg_persist.
type Type initiator.ReservationType

// Type implements pflag.Value.
func (*Type) Type() string { return "type" }

func (t Type) String() string { return initiator.ReservationType(t).String() }

// MarshalText implements encoding.TextMarshaler.
func (t Type) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (t *Type) UnmarshalText(text []byte) error { return t.Set(string(text)) }

// Set implements pflag.Value.
func (t *Type) Set(text string) error {
	for kind := initiator.WriteExclusive; kind <= initiator.ExclusiveAccessAllRegistrants; kind++ {
		if kind.Valid() && (strings.EqualFold(text, kind.String()) || text == strconv.Itoa(int(kind))) {
			*t = Type(kind)
			return nil
		}
	}
	return errors.New("use write-exclusive or exclusive-access, alone or with -registrants-only or -all-registrants")
}
