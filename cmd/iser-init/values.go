package main

import (
	"encoding/hex"
	"errors"
	"strings"
	"time"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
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

func (i *isid) Set(text string) (err error) {
	*i, err = iscsi.ParseISID(text)
	return err
}

// timeoutOrNever is the value of --fail-after and --fence-after.
type timeoutOrNever time.Duration

func (*timeoutOrNever) Type() string { return "duration" }

func (t *timeoutOrNever) String() string {
	if time.Duration(*t) == initiator.Forever {
		return "never"
	}
	return time.Duration(*t).String()
}

func (t *timeoutOrNever) Set(text string) error {
	if strings.EqualFold(text, "never") {
		*t = timeoutOrNever(initiator.Forever)
		return nil
	}
	duration, err := time.ParseDuration(text)
	if err != nil || duration <= 0 {
		return errors.New("use a time above zero, like 30s or 2m, or the word never")
	}
	*t = timeoutOrNever(duration)
	return nil
}
