package attach

import (
	"cmp"
	"encoding/hex"
	"errors"
	"regexp"
	"slices"
	"strings"

	"github.com/goiser/goiser/initiator"
	"github.com/goiser/goiser/internal/iscsi"
)

const recordVersion = 1

// MaxName is the length of the longest name of an attachment.
const MaxName = 100

var unfitForName = regexp.MustCompile(`[^\w.-]+`)

// ValidName reports whether an attachment may have this name. It takes letters, digits, dots, dashes
// and underscores, and starts with a letter or digit.
func ValidName(name string) bool { return fileName(name) == name }

// fileName makes text fit for a file's name.
func fileName(text string) string {
	text = strings.TrimLeft(unfitForName.ReplaceAllString(text, "_"), "._-")
	return cmp.Or(text[:min(len(text), MaxName)], "disk")
}

// Disk tells one disk from another. Some targets' serials and NAAs are not unique alone.
type Disk struct {
	Target string `json:"target"`
	LUN    int    `json:"lun"`
	Serial string `json:"serial"`
	NAA    string `json:"naa"`
}

func diskOf(info initiator.Info) Disk {
	return Disk{Target: info.Target, LUN: info.LUN, Serial: info.Serial, NAA: info.NAA}
}

// record is what is stored of an attachment. It outlives the device, so that the next attachment has the same
// initiator name and ISID, and with them the same registrations. It does not say whether there is a device:
// the kernel is asked for one with the label.
type record struct {
	Label         string `json:"label"`
	InitiatorName string `json:"initiator_name"`
	ISID          string `json:"isid"`
	// URLs have no credentials.
	URLs []string `json:"urls"`
	Disk
}

func (r record) Validate() error {
	if !ValidName(r.Label) || len(r.URLs) == 0 {
		return errors.New("it lacks a label or a URL")
	}
	_, err := iscsi.ParseISID(r.ISID)
	return err
}

// formatISID gives an ISID as a record has it. The zero ISID stands for none.
func formatISID(isid [6]byte) string {
	if isid == [6]byte{} {
		return ""
	}
	return hex.EncodeToString(isid[:])
}

func (r record) hasPaths(urls []string) bool {
	return !slices.ContainsFunc(urls, func(url string) bool { return !slices.Contains(r.URLs, url) })
}

// keepsPaths reports whether each of the record's ISIDs would log in to the same target as before. A path's
// ISID derives from the place of its URL in the list. So a URL may have a new address, but may not move to
// another place.
func (r record) keepsPaths(urls []string) bool {
	if len(urls) < len(r.URLs) {
		return false
	}
	for i, text := range r.URLs {
		before, _ := initiator.ParseURL(text)
		now, _ := initiator.ParseURL(urls[i])
		if urls[i] != text && slices.Contains(r.URLs, urls[i]) || !strings.EqualFold(now.Target, before.Target) {
			return false
		}
	}
	return true
}

// sameDisk reports whether d is the recorded disk, reached through the target and LUN of any recorded URL.
func (r record) sameDisk(d Disk) bool {
	if r.Serial != d.Serial || r.NAA != d.NAA {
		return false
	}
	return slices.ContainsFunc(r.URLs, func(text string) bool {
		url, _ := initiator.ParseURL(text)
		return strings.EqualFold(url.Target, d.Target) && url.LUN == d.LUN
	})
}
