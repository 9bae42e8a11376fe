package main

import (
	"encoding/hex"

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
