package fp8rt

// #include <fp8rt.h>
import "C"

import (
	"strconv"
	"unsafe"
)

// A Group is scalers that end their step together, in one launch.
type Group struct{ group *handle }

// NewGroup groups scalers of any kinds. None may appear twice.
func (ctx *Context) NewGroup(scalers ...*Scaler) (*Group, error) {
	c := begin("Context.NewGroup")
	defer c.end()
	self := c.context(ctx)
	members := make([]*C.fp8rt_scaler, len(scalers))
	for i, s := range scalers {
		members[i] = c.scaler("scalers["+strconv.Itoa(i)+"]", s)
	}
	if c.err != nil {
		return nil, c.err
	}
	var made *C.fp8rt_group
	status := C.fp8rt_group_create(self, unsafe.SliceData(members), C.int64_t(len(members)), &made, &c.failure)
	if err := c.check(status); err != nil {
		return nil, err
	}
	return &Group{c.adopt(unsafe.Pointer(made), func(p unsafe.Pointer) {
		C.fp8rt_group_destroy((*C.fp8rt_group)(p))
	})}, nil
}

// Close releases the group, and leaves its scalers open.
func (g *Group) Close() error { return g.handle().close() }

// Gather writes each member's pending amax into one row of float32. Ranks agree on their scales
// by reducing that row to its maximum and passing it to [Group.Update].
func (g *Group) Gather(run Run, amaxes *Tensor) error {
	c := begin("Group.Gather")
	defer c.end()
	self, cAmaxes := c.group(g), c.tensor("amaxes", amaxes)
	c.setRun(run)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_group_gather(self, cAmaxes, &c.run, &c.failure))
}

// Update is [Scaler.Update] for every member. amaxes may be nil.
func (g *Group) Update(run Run, amaxes *Tensor) error {
	c := begin("Group.Update")
	defer c.end()
	self, cAmaxes := c.group(g), c.optionalTensor("amaxes", amaxes)
	c.setRun(run)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_group_update(self, cAmaxes, &c.run, &c.failure))
}

func (g *Group) handle() *handle {
	if g == nil {
		return nil
	}
	return g.group
}

func (c *call) group(g *Group) *C.fp8rt_group {
	return (*C.fp8rt_group)(c.hold("the group", g.handle(), shared))
}
