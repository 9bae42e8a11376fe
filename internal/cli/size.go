package cli

import (
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"strings"
)

// Size is a number of bytes, as a flag or in a configuration file. Units are powers of 1024.
type Size int64

const unitLetters = "KMGTPE"

var sizePattern = regexp.MustCompile(`^(\d{1,20}(?:\.\d{1,20})?)[\s\pZ]*(?:B|([` + unitLetters + `])(I?B?))?$`)

// ParseSize reads a size such as 4096, 4k, 4K, 4KiB or "1.5 GiB". It refuses 4KB, which some
// read as 4000 and others as 4096.
func ParseSize(text string) (Size, error) {
	match := sizePattern.FindStringSubmatch(strings.ToUpper(strings.TrimSpace(text)))
	if match == nil {
		return 0, errors.New("not a size; write one like 4096, 4k, 64M or 1.5GiB")
	}
	number, letter, suffix := match[1], match[2], match[3]
	if suffix == "B" {
		return 0, fmt.Errorf("%sB may mean powers of 1000 or of 1024; write %s%siB, or a number of bytes", letter, number, letter)
	}
	size, _ := new(big.Rat).SetString(number)
	if letter != "" {
		size.Mul(size, big.NewRat(1<<(10*(strings.Index(unitLetters, letter)+1)), 1))
	}
	switch {
	case !size.IsInt():
		return 0, errors.New("not a whole number of bytes; use a smaller unit")
	case !size.Num().IsInt64():
		return 0, errors.New("too large; a size must be under 8 EiB")
	}
	return Size(size.Num().Int64()), nil
}

// String gives the size exactly, in the largest unit that divides it.
func (s Size) String() string {
	for power := len(unitLetters); power > 0 && s != 0; power-- {
		if unit := Size(1) << (10 * power); s%unit == 0 {
			return fmt.Sprintf("%d %ciB", s/unit, unitLetters[power-1])
		}
	}
	if s == 0 {
		return "0"
	}
	return fmt.Sprintf("%d B", int64(s))
}

// Rounded gives the size to about three digits, for people to read.
func (s Size) Rounded() string {
	value, unit := float64(s), "B"
	for i := 0; value >= 1024; i++ {
		value, unit = value/1024, unitLetters[i:i+1]+"iB"
	}
	if value >= 100 {
		return fmt.Sprintf("%.0f %s", value, unit)
	}
	return fmt.Sprintf("%.3g %s", value, unit)
}

// Set implements pflag.Value.
func (s *Size) Set(text string) (err error) {
	*s, err = ParseSize(text)
	return err
}

// Type implements pflag.Value.
func (*Size) Type() string { return "size" }

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Size) UnmarshalText(text []byte) error { return s.Set(string(text)) }
