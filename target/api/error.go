package api

import "fmt"

// Code is the kind of a refusal, for a program to act on.
type Code string

// The codes. Only after Unavailable or Internal may a change have been made in spite of the error, and
// it is then safe to ask again.
const (
	Invalid      Code = "invalid"      // The request is wrong in itself.
	Unauthorized Code = "unauthorized" // It has no valid token or certificate.
	Forbidden    Code = "forbidden"    // The token is read-only, or the object is the configuration's.
	NotFound     Code = "not_found"
	Exists       Code = "exists"      // The name is taken by an object that differs.
	InUse        Code = "in_use"      // An export or a snapshot is in the way.
	TooLarge     Code = "too_large"   // A size or a count is past its limit.
	Full         Code = "full"        // The pool has no room.
	Unsupported  Code = "unsupported" // The pool or the server cannot do that.
	Unavailable  Code = "unavailable" // Storage has not answered in time, or the server is stopping.
	Internal     Code = "internal"
)

// Error is a refusal by the server. Its message says what failed and what to do.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
}

// Error implements error.
func (e *Error) Error() string { return e.Message }

// Errorf returns an [*Error] with this code.
func (c Code) Errorf(format string, args ...any) error {
	return &Error{Code: c, Message: fmt.Sprintf(format, args...)}
}
