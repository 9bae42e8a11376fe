package cli

import (
	"errors"
	"math"
	"strings"
	"time"
)

// Timeout is a time above zero, or the word never. That word gives the longest duration, which is also the value
// of initiator.Forever.
type Timeout time.Duration

const never Timeout = math.MaxInt64

// String gives the timeout in a form that [Timeout.Set] reads.
func (t Timeout) String() string {
	if t == never {
		return "never"
	}
	return time.Duration(t).String()
}

// Set implements pflag.Value.
func (t *Timeout) Set(text string) error {
	if strings.EqualFold(text, "never") {
		*t = never
		return nil
	}
	duration, err := time.ParseDuration(text)
	if err != nil || duration <= 0 {
		return errors.New("use a time above zero, like 30s or 2m, or the word never")
	}
	*t = Timeout(duration)
	return nil
}

// Type implements pflag.Value.
func (*Timeout) Type() string { return "duration" }
