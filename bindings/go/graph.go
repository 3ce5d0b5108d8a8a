package fp8rt

// #include <fp8rt.h>
import "C"

import "unsafe"

// A Graph is recorded work that replays in one launch. It keeps alive the memory that it uses,
// unless that is borrowed.
type Graph struct{ graph *handle }

// Capture calls record, and returns a graph of the operations that were given s meanwhile, from
// any goroutine. They do not run. s is not the default stream, and a call that waits, such as
// [Upload], is refused. If record fails or panics, the recording is abandoned; its error is
// returned as it is.
func (s *Stream) Capture(record func() error) (*Graph, error) {
	c := begin("Stream.Capture")
	defer c.end()
	self := c.stream(s)
	if record == nil {
		c.refuse(nil, "record is nil")
	}
	if c.err != nil {
		return nil, c.err
	}

	var made *C.fp8rt_graph
	if err := c.check(C.fp8rt_graph_begin(s.context(), self, &made, &c.failure)); err != nil {
		return nil, err
	}
	graph := c.adopt(unsafe.Pointer(made), func(p unsafe.Pointer) {
		C.fp8rt_graph_destroy((*C.fp8rt_graph)(p))
	})
	ended := false
	defer func() {
		if !ended {
			graph.close()
		}
	}()

	if err := record(); err != nil {
		return nil, err
	}
	if err := c.check(C.fp8rt_graph_end(made, &c.failure)); err != nil {
		return nil, err
	}
	ended = true
	return &Graph{graph}, nil
}

// Close releases the graph.
func (g *Graph) Close() error { return g.handle().close() }

// Launch queues the graph's work on a stream. Nil is the default stream.
func (g *Graph) Launch(stream *Stream) error {
	c := begin("Graph.Launch")
	defer c.end()
	self, cStream := (*C.fp8rt_graph)(c.hold("the graph", g.handle(), shared)), c.streamOrDefault(stream)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_graph_launch(self, cStream, &c.failure))
}

func (g *Graph) handle() *handle {
	if g == nil {
		return nil
	}
	return g.graph
}
