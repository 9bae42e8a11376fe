package config

import (
	"errors"
	"path/filepath"
	"strings"
)

// Readlink is [os.Readlink], or a function that may also give up with ErrNoAnswer.
type Readlink func(path string) (string, error)

// ErrNoAnswer says that a path's filesystem has not answered.
var ErrNoAnswer = errors.New("the filesystem does not answer")

// maxLinks is how many symbolic links Linux follows in one path.
const maxLinks = 40

// stableName resolves the links in an absolute path, so that every way to name a file gives one
// identity, even while the file is missing. It stops at /dev: there the links, such as
// /dev/disk/by-id/* or /dev/vg/lv, keep their meaning after a reboot, and what they lead to does not.
func stableName(path string, readlink Readlink) (name string, unresolved bool) {
	resolved, rest := "/", strings.Split(path, "/")
	for links := 0; len(rest) > 0; {
		next := filepath.Join(resolved, rest[0])
		rest = rest[1:]
		link, err := readlink(next)
		unresolved = unresolved || errors.Is(err, ErrNoAnswer)
		if err != nil || links == maxLinks || inDev(next) {
			resolved = next
			continue
		}
		links++
		if filepath.IsAbs(link) {
			resolved = "/"
		}
		rest = append(strings.Split(link, "/"), rest...)
	}
	return resolved, unresolved
}
