package manager

import (
	"os"
	"path/filepath"
	"strings"
)

// mountTable is the set of mount points. It tells which filesystem a path is on without touching that.
type mountTable map[string]bool

// readMounts reads the mount table. Without /proc it returns an empty one, and all paths then count as one
// filesystem.
func readMounts() mountTable {
	text, _ := os.ReadFile("/proc/self/mounts")
	unescape := strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)
	table := mountTable{}
	for line := range strings.Lines(string(text)) {
		if fields := strings.Split(line, " "); len(fields) > 1 {
			table[unescape.Replace(fields[1])] = true
		}
	}
	return table
}

// pointOf returns the mount point of an absolute path that has no symbolic links in it.
func (t mountTable) pointOf(path string) string {
	for !t[path] && path != filepath.Dir(path) {
		path = filepath.Dir(path)
	}
	return path
}
