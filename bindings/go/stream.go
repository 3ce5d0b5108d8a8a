package fp8rt

// #include <fp8rt.h>
import "C"

import "unsafe"

// A Stream is a queue of work that runs in order.
type Stream struct {
	stream *handle
	value  uintptr
}

// NewStream makes a stream that does not synchronize with the default one.
func (ctx *Context) NewStream() (*Stream, error) {
	c := begin("Context.NewStream")
	defer c.end()
	self := c.context(ctx)
	if c.err != nil {
		return nil, c.err
	}
	var made *C.fp8rt_stream
	if err := c.check(C.fp8rt_stream_create(self, &made, &c.failure)); err != nil {
		return nil, err
	}
	value := uintptr(C.fp8rt_stream_value(made))
	return &Stream{c.adopt(unsafe.Pointer(made), destroyStream), value}, nil
}

// WrapStream borrows a CUstream or a hipStream_t. The value 0 is the default stream.
func (ctx *Context) WrapStream(value uintptr) (*Stream, error) {
	c := begin("Context.WrapStream")
	defer c.end()
	c.context(ctx)
	if c.err != nil {
		return nil, c.err
	}
	return &Stream{c.adopt(nil, destroyStream), value}, nil // Destroying NULL does nothing.
}

// Close releases the stream. Work that is queued on it still runs.
func (s *Stream) Close() error { return s.handle().close() }

// Value returns the integer that names the stream to the vendor's runtime. It does not keep s alive.
func (s *Stream) Value() (uintptr, error) {
	c := begin("Stream.Value")
	defer c.end()
	value := c.stream(s)
	return uintptr(value), c.err
}

// Synchronize waits for all that is queued on the stream.
func (s *Stream) Synchronize() error {
	c := begin("Stream.Synchronize")
	defer c.end()
	self := c.stream(s)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_synchronize(s.context(), self, &c.failure))
}

// Wait makes later work on the stream wait for the event. It returns at once.
func (s *Stream) Wait(event *Event) error {
	c := begin("Stream.Wait")
	defer c.end()
	self, cEvent := c.stream(s), c.event("the event", event)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_event_wait(cEvent, self, &c.failure))
}

func (s *Stream) handle() *handle {
	if s == nil {
		return nil
	}
	return s.stream
}

// context is valid while s is held, even if the Context is closed.
func (s *Stream) context() *C.fp8rt_context { return (*C.fp8rt_context)(s.stream.parent.pointer) }

func (c *call) stream(s *Stream) C.uint64_t {
	c.hold("the stream", s.handle(), shared)
	if c.err != nil {
		return 0
	}
	return C.uint64_t(s.value)
}

// streamOrDefault reads nil as a [Run] does.
func (c *call) streamOrDefault(s *Stream) C.uint64_t {
	if s == nil {
		return 0
	}
	return c.stream(s)
}

func destroyStream(p unsafe.Pointer) { C.fp8rt_stream_destroy((*C.fp8rt_stream)(p)) }
