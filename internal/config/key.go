package config

import (
	"fmt"
	"slices"
	"strings"
)

// Key locates a value in a configuration. Each element is the name of a key, or an index into a list.
type Key []any

func (k Key) with(steps ...any) Key { return slices.Concat(k, steps) }

// String returns the key in dotted form, such as target.disk.lun. It leaves out the indexes, because messages give
// a line number instead.
func (k Key) String() string {
	var names []string
	for _, step := range k {
		if name, ok := step.(string); ok {
			names = append(names, name)
		}
	}
	return strings.Join(names, ".")
}

// Errorf returns an [Error] about the key's value.
func (k Key) Errorf(format string, args ...any) error {
	return &Error{Key: k, Err: fmt.Errorf(format, args...)}
}

// Error is an error or a warning about the value of one key.
type Error struct {
	Key Key
	Err error
}

func (e *Error) Error() string { return e.Err.Error() }

func (e *Error) Unwrap() error { return e.Err }

// foldKey lets Read-Only mean read_only.
func foldKey(name string) string {
	return strings.ReplaceAll(strings.ToLower(strings.TrimSpace(name)), "-", "_")
}
