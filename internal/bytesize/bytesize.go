// Package bytesize writes sizes for messages, in libraries and commands alike.
package bytesize

import "fmt"

// Letters are the first letters of the units, which are powers of 1024.
const Letters = "KMGTPE"

// Exact gives a size in the largest unit that divides it.
func Exact(bytes int64) string {
	if bytes == 0 {
		return "0"
	}
	for power := len(Letters); power > 0; power-- {
		if unit := int64(1) << (10 * power); bytes%unit == 0 {
			return fmt.Sprintf("%d %ciB", bytes/unit, Letters[power-1])
		}
	}
	return fmt.Sprintf("%d B", bytes)
}
