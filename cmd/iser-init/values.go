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
