package fp8rt

// #include <fp8rt.h>
import "C"

import (
	"time"
	"unsafe"
)

// An Event marks a point in a stream's work.
type Event struct{ event *handle }

// NewEvent makes an event that is not yet recorded.
func (ctx *Context) NewEvent() (*Event, error) {
	c := begin("Context.NewEvent")
	defer c.end()
	self := c.context(ctx)
	if c.err != nil {
		return nil, c.err
	}
	var made *C.fp8rt_event
	if err := c.check(C.fp8rt_event_create(self, &made, &c.failure)); err != nil {
		return nil, err
	}
	return &Event{c.adopt(unsafe.Pointer(made), func(p unsafe.Pointer) {
		C.fp8rt_event_destroy((*C.fp8rt_event)(p))
	})}, nil
}

// Close releases the event.
func (e *Event) Close() error { return e.handle().close() }

// Record puts the event after all that is queued on the stream. Nil is the default stream.
func (e *Event) Record(stream *Stream) error {
	c := begin("Event.Record")
	defer c.end()
	self, cStream := c.event("the event", e), c.streamOrDefault(stream)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_event_record(self, cStream, &c.failure))
}

// Synchronize waits for the event.
func (e *Event) Synchronize() error {
	c := begin("Event.Synchronize")
	defer c.end()
	self := c.event("the event", e)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_event_synchronize(self, &c.failure))
}

// Since waits for both events, and returns the time from start to e.
func (e *Event) Since(start *Event) (time.Duration, error) {
	c := begin("Event.Since")
	defer c.end()
	self, cStart := c.event("the event", e), c.event("start", start)
	if c.err != nil {
		return 0, c.err
	}
	var seconds C.double
	err := c.check(C.fp8rt_event_elapsed(cStart, self, &seconds, &c.failure))
	return duration(seconds), err
}

func (e *Event) handle() *handle {
	if e == nil {
		return nil
	}
	return e.event
}

func (c *call) event(name string, e *Event) *C.fp8rt_event {
	return (*C.fp8rt_event)(c.hold(name, e.handle(), shared))
}

func duration(seconds C.double) time.Duration {
	return time.Duration(float64(seconds) * float64(time.Second))
}
