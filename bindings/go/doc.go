// Package fp8rt quantizes matrices to FP8 and multiplies them, for any shape, on GPUs and CPUs.
// It binds the C library of that name, which pkg-config finds. The library's header, fp8rt.h,
// has the full rules of each operation.
//
// A [Context] opens a device and makes everything else. A [Scaler] quantizes a [Tensor], [Matmul]
// multiplies two, and [Linear] does both for a layer. Each operation takes a [Run] first, which
// says where it runs. A scale always means real = code * scale.
//
// # Handles
//
// Contexts, tensors, scalers, groups, streams, events, graphs and plans are handles. Close them in
// any order, on any goroutine and as often as you like: what still needs a handle, such as a view
// or a call in progress, keeps its resources alive. Close always returns nil. The garbage collector
// closes a forgotten handle eventually, but it cannot see how much device memory is waiting.
//
// Goroutines may share handles, and need not lock their threads. The exceptions are a [Plan] and
// the SetAddress methods, where a call that overlaps another fails with [ErrBusy].
//
// # Addresses
//
// A uintptr names memory or a stream from elsewhere, such as another GPU binding. Nothing checks
// it, and it must outlive the work and the graphs that use it. It must not point into Go's own
// memory: move slices with [Upload] and [Download].
//
// # Errors
//
// Every error is an [*Error], and a refused call changes nothing. A nil, zero or closed handle is
// refused, unless the argument is optional and nil. A nil pointer to options means every default,
// and a nil stream as an argument is the default stream.
package fp8rt
