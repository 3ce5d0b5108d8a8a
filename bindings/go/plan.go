package fp8rt

// #include <fp8rt.h>
import "C"

import "unsafe"

// A Plan answers questions about operations without running them. Make the calls as usual, with
// the plan in their [Run]; their tensors and scalers may be placeholders.
//
// A plan serves one call at a time, and refuses another with [ErrBusy].
type Plan struct{ plan *handle }

// A Space is a set of kernel configurations.
type Space int32

// The spaces.
const (
	SpaceDefault    Space = 0 // the likely choices
	SpaceExhaustive Space = 1 // all that the tuner can try
)

// NewPlan makes an empty plan.
func (ctx *Context) NewPlan() (*Plan, error) {
	c := begin("Context.NewPlan")
	defer c.end()
	self := c.context(ctx)
	if c.err != nil {
		return nil, c.err
	}
	var made *C.fp8rt_plan
	if err := c.check(C.fp8rt_plan_create(self, &made, &c.failure)); err != nil {
		return nil, err
	}
	return &Plan{c.adopt(unsafe.Pointer(made), func(p unsafe.Pointer) {
		C.fp8rt_plan_destroy((*C.fp8rt_plan)(p))
	})}, nil
}

// Close releases the plan.
func (p *Plan) Close() error { return p.handle().close() }

// WorkspaceBytes returns a size that serves each of the calls, whatever is tuned or pinned later.
func (p *Plan) WorkspaceBytes() (int, error) {
	c := begin("Plan.WorkspaceBytes")
	defer c.end()
	self := c.plan(p)
	if c.err != nil {
		return 0, c.err
	}
	var bytes C.uint64_t
	err := c.check(C.fp8rt_plan_workspace(self, &bytes, &c.failure))
	return int(bytes), err
}

// Explain returns the kernels, configurations and copies that the calls would use, one to a line.
func (p *Plan) Explain() (string, error) {
	c := begin("Plan.Explain")
	defer c.end()
	self := c.plan(p)
	return c.text(func(buffer *C.char, capacity C.uint64_t, size *C.uint64_t) C.fp8rt_status {
		return C.fp8rt_plan_explain(self, buffer, capacity, size, &c.failure)
	})
}

// Prepare compiles and loads what the calls need, for their own number of rows and every smaller one.
func (p *Plan) Prepare() error {
	c := begin("Plan.Prepare")
	defer c.end()
	self := c.plan(p)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_plan_prepare(self, &c.failure))
}

// Configs returns the valid configurations of the plan's matmuls and quantizing. The CPU has none.
func (p *Plan) Configs(space Space) ([]string, error) {
	c := begin("Plan.Configs")
	defer c.end()
	self := c.plan(p)
	return splitLines(c.text(func(buffer *C.char, capacity C.uint64_t, size *C.uint64_t) C.fp8rt_status {
		return C.fp8rt_plan_configs(self, C.fp8rt_space(space), buffer, capacity, size, &c.failure)
	}))
}

func (p *Plan) handle() *handle {
	if p == nil {
		return nil
	}
	return p.plan
}

func (c *call) plan(p *Plan) *C.fp8rt_plan {
	return (*C.fp8rt_plan)(c.hold("the plan", p.handle(), alone))
}
