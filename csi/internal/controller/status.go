package controller

import (
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goiser/goiser/target/api"
)

// statusOf gives an error of the management API the code that CSI has for it. It accepts nil.
func statusOf(err error) error {
	refusal, refused := errors.AsType[*api.Error](err)
	switch {
	case err == nil:
		return nil
	case !refused:
		return status.Errorf(codes.Unavailable, "iser-target: %v", err)
	}
	code := codes.Internal
	switch refusal.Code {
	case api.Unauthorized:
		return status.Errorf(codes.Unauthenticated, "iser-target refuses the driver's token: %v; correct the Secret, and restart the controller", err)
	case api.Forbidden:
		code = codes.PermissionDenied
	case api.Invalid:
		code = codes.InvalidArgument
	case api.NotFound:
		code = codes.NotFound
	case api.Exists:
		code = codes.AlreadyExists
	case api.InUse, api.Unsupported:
		code = codes.FailedPrecondition
	case api.TooLarge:
		code = codes.OutOfRange
	case api.Full:
		code = codes.ResourceExhausted
	case api.Unavailable:
		code = codes.Unavailable
	}
	return status.Errorf(code, "iser-target: %v", err)
}

// recode replaces one code by another, where a call gives the first a narrower meaning.
func recode(err error, from, to codes.Code) error {
	if status.Code(err) == from {
		return status.Error(to, status.Convert(err).Message())
	}
	return err
}

func isNotFound(err error) bool { return status.Code(err) == codes.NotFound }
