package config

import (
	"fmt"
	"slices"
	"strings"
)

// Key is the way to a value: names of keys, and indexes into lists.
type Key []any

func (k Key) with(steps ...any) Key { return slices.Concat(k, steps) }

// String gives the key as in target.disk.lun. A line number says more than the indexes would.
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

// Error is a complaint about one value.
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
