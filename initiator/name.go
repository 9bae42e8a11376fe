package initiator

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/goiser/goiser/internal/iscsi"
	"github.com/goiser/goiser/internal/statefile"
)

const (
	systemNameFile = "/etc/iscsi/initiatorname.iscsi"
	namePrefix     = "iqn.2026-01.io.github.goiser:"
	nameFile       = "initiator.json"
	nameVersion    = 1
)

// DefaultName returns the machine's initiator name from /etc/iscsi/initiatorname.iscsi. Where that
// is missing or unreadable it derives one from the machine's identity and, unless stateDir is empty,
// keeps it there, so that it outlives a change of host name.
func DefaultName(stateDir string) (string, error) {
	if text, err := os.ReadFile(systemNameFile); err == nil {
		if name := nameIn(string(text)); name != "" {
			return name, nil
		}
	}
	if stateDir == "" {
		return machineName(), nil
	}
	return keptName(filepath.Join(stateDir, nameFile))
}

// nameIn returns the name in a file of open-iscsi's, or nothing.
func nameIn(text string) string {
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		key, value, _ := strings.Cut(line, "=")
		if words := strings.Fields(value); strings.TrimSpace(key) == iscsi.KeyInitiatorName && len(words) > 0 {
			return words[0]
		}
	}
	return ""
}

// machineName derives a name from the machine ID and the host name. It hashes them, because the machine ID is
// confidential.
func machineName() string {
	id, _ := os.ReadFile("/etc/machine-id") // Either may be missing.
	host, _ := os.Hostname()
	sum := sha256.Sum256(fmt.Append(id, host, namePrefix))
	return fmt.Sprintf("%s%x", namePrefix, sum[:6])
}

type nameRecord struct {
	Name string `json:"name"`
}

func (r *nameRecord) Validate() error { return iscsi.CheckName(r.Name) }

func keptName(path string) (string, error) {
	var record nameRecord
	err := statefile.Load(path, nameVersion, &record)
	if errors.Is(err, fs.ErrNotExist) {
		record.Name = machineName()
		err = statefile.Save(path, nameVersion, record)
	}
	return record.Name, err
}

// NewISID returns a session identifier of the random type, which is outside the range that
// open-iscsi uses under the same initiator name.
func NewISID() [6]byte {
	const randomType = 0x80
	isid := [6]byte{randomType}
	_, _ = rand.Read(isid[1:]) // It never fails.
	return isid
}

// nthISID derives the ISID of a queue's nth path. It leaves the last two bytes alone, because users number
// their own ISIDs there.
func nthISID(first [6]byte, n int) [6]byte {
	first[3] += byte(n)
	return first
}
