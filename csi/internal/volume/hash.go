package volume

import (
	"crypto/sha256"
	"encoding/hex"
)

// Hash returns 32 hex digits that stand for any text. They are part of the stored names of disks, snapshots,
// hosts and records, so the result must never change.
func Hash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:16])
}
