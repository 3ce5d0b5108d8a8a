package fp8rt

// #cgo pkg-config: fp8rt
// #include <fp8rt.h>
import "C"

import "errors"

// A Status is a kind of failure, and a target for [errors.Is].
type Status int32

// The kinds of failure.
const (
	ErrInvalid       Status = 1 // the call breaks a rule
	ErrUnsupported   Status = 2 // the call makes sense, but fp8rt does not do that
	ErrOutOfMemory   Status = 3 // on the host or on the device
	ErrUnavailable   Status = 4 // a device, driver or compiler is absent or unusable
	ErrCompileFailed Status = 5 // a kernel did not compile
	ErrDeviceFailed  Status = 6 // the driver reported an error
	ErrFileFailed    Status = 7 // a file could not be read or written
	ErrCanceled      Status = 8 // a search was stopped
	ErrInternal      Status = 9 // a bug in fp8rt
)

// Error returns the status's name, such as "fp8rt: invalid".
func (s Status) Error() string {
	return "fp8rt: " + C.GoString(C.fp8rt_status_name(C.fp8rt_status(s)))
}

// Is makes [ErrUnsupported] match [errors.ErrUnsupported].
func (s Status) Is(target error) bool {
	return s == ErrUnsupported && target == errors.ErrUnsupported
}

// Two causes of [ErrInvalid] that [errors.Is] can tell apart.
var (
	// ErrClosed means that a handle was used after its Close.
	ErrClosed = errors.New("fp8rt: handle is closed")
	// ErrBusy means that two calls overlapped on a handle that one of them needs to itself.
	ErrBusy = errors.New("fp8rt: handle is busy")
)

// An Error is a failed call.
type Error struct {
	Status  Status
	Message string // names the function, the argument and the rule
	cause   error
}

// Error returns the message.
func (e *Error) Error() string { return e.Message }

// Unwrap returns the status, and the cause if there is one.
func (e *Error) Unwrap() []error {
	if e.cause == nil {
		return []error{e.Status}
	}
	return []error{e.Status, e.cause}
}
