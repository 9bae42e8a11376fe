package cli

import (
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"strings"

	"github.com/goiser/goiser/internal/bytesize"
)

// Size is a number of bytes, as a flag or in a configuration file. Units are powers of 1024.
type Size int64

var sizePattern = regexp.MustCompile(`^(\d{1,20}(?:\.\d{1,20})?)[\s\pZ]*(?:B|([` + bytesize.Letters + `])(I?B?))?$`)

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
		size.Mul(size, big.NewRat(1<<(10*(strings.Index(bytesize.Letters, letter)+1)), 1))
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
func (s Size) String() string { return bytesize.Exact(int64(s)) }

// Rounded gives the size to about three digits, for people to read.
func (s Size) Rounded() string {
	value, unit := float64(s), "B"
	for i := 0; value >= 1024; i++ {
		value, unit = value/1024, bytesize.Letters[i:i+1]+"iB"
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
