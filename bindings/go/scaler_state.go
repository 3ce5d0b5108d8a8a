package fp8rt

// #include <fp8rt.h>
import "C"

import "unsafe"

// Indexes into a scaler's state, which has StateHistory + History elements.
const (
	StateScale      = 0 // static, or delayed once seeded; else 0
	StateMultiplier = 1 // delayed once seeded; else 0
	StatePending    = 2 // the largest amax since the last update
	StateFrozen     = 3 // 0 or 1
	StateHistory    = 4 // newest first
)

// State returns a view of all that changes in the scaler, as one row of float32.
func (s *Scaler) State() (*Tensor, error) {
	c := begin("Scaler.State")
	defer c.end()
	self := c.scaler("the scaler", s)
	return c.newTensor(func(made **C.fp8rt_tensor) C.fp8rt_status {
		return C.fp8rt_scaler_view_state(self, made, &c.failure)
	})
}

// Initialize writes the state of a fresh, unfrozen scaler, whatever the memory held.
func (s *Scaler) Initialize(run Run) error {
	c := begin("Scaler.Initialize")
	defer c.end()
	self := c.scaler("the scaler", s)
	c.setRun(run)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_scaler_initialize(self, &c.run, &c.failure))
}

// Reset forgets the history and the pending amax. A frozen scaler stays frozen.
func (s *Scaler) Reset(run Run) error {
	c := begin("Scaler.Reset")
	defer c.end()
	self := c.scaler("the scaler", s)
	c.setRun(run)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_scaler_reset(self, &c.run, &c.failure))
}

// SetFrozen freezes or thaws the scaler. A frozen one records nothing and ignores updates.
func (s *Scaler) SetFrozen(run Run, frozen bool) error {
	c := begin("Scaler.SetFrozen")
	defer c.end()
	self := c.scaler("the scaler", s)
	c.setRun(run)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_scaler_freeze(self, cBool(frozen), &c.run, &c.failure))
}

// Update ends a step: the pending amax enters the history, and the scale follows. amax is nil, or
// a 1x1 float32 tensor that stands in for the pending one; 0 discards the step.
func (s *Scaler) Update(run Run, amax *Tensor) error {
	c := begin("Scaler.Update")
	defer c.end()
	self, cAmax := c.scaler("the scaler", s), c.optionalTensor("amax", amax)
	c.setRun(run)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_scaler_update(self, cAmax, &c.run, &c.failure))
}

// Save waits for the stream and returns the scaler as bytes, which are the same on every device
// and in every language.
func (s *Scaler) Save(run Run) ([]byte, error) {
	c := begin("Scaler.Save")
	defer c.end()
	self := c.scaler("the scaler", s)
	c.setRun(run)
	return c.bytes(func(buffer *C.char, capacity C.uint64_t, size *C.uint64_t) C.fp8rt_status {
		return C.fp8rt_scaler_save(self, unsafe.Pointer(buffer), capacity, size, &c.run, &c.failure)
	})
}

// LoadScaler makes a scaler from what [Scaler.Save] returned.
func (ctx *Context) LoadScaler(saved []byte) (*Scaler, error) {
	c := begin("Context.LoadScaler")
	defer c.end()
	self, from := c.context(ctx), indexable(saved)
	return c.newScaler(func(made **C.fp8rt_scaler) C.fp8rt_status {
		return C.fp8rt_scaler_load(self, unsafe.Pointer(&from[0]), C.uint64_t(len(saved)), made, &c.failure)
	})
}

// Restore fills s from a saved scaler of the same description, so that its groups and graphs go
// on. It waits for the stream.
func (s *Scaler) Restore(run Run, saved []byte) error {
	c := begin("Scaler.Restore")
	defer c.end()
	self := c.scaler("the scaler", s)
	c.setRun(run)
	if c.err != nil {
		return c.err
	}
	from := indexable(saved)
	return c.check(C.fp8rt_scaler_restore(self, unsafe.Pointer(&from[0]), C.uint64_t(len(saved)), &c.run, &c.failure))
}
