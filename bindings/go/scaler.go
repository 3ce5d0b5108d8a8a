package fp8rt

// #include <fp8rt.h>
import "C"

import "unsafe"

// A Scaler is the state machine that chooses scales.
//
// A delayed one that has served 1024 quantizings with no update takes each tensor's own amax,
// unless it is frozen.
type Scaler struct{ scaler *handle }

// Scaling says where a scaler's scales come from.
type Scaling int32

// The kinds of scaler.
const (
	Dynamic Scaling = 0 // from each tensor's own amax, for any block
	Delayed Scaling = 1 // from the amaxes of earlier steps, for the whole tensor
	Static  Scaling = 2 // the caller's scale, for the whole tensor
)

// An Algorithm picks the amax from a delayed scaler's history.
type Algorithm int32

// The algorithms.
const (
	AlgorithmMax        Algorithm = 0
	AlgorithmMostRecent Algorithm = 1
)

// Overflow says what a static scaler writes for a value that is too large.
type Overflow int32

// The responses to an overflow.
const (
	OverflowSaturate Overflow = 0
	OverflowNaN      Overflow = 1 // keeps it visible to a loss scaler
)

// A ScalerDesc describes a scaler. A field that does not apply to its Scaling must be zero.
type ScalerDesc struct {
	Scaling    Scaling
	Format     DType     // one of the FP8 formats
	Margin     int       // dynamic, delayed: headroom in powers of two, 0 to 16
	PowerOfTwo bool      // dynamic, delayed: rounds scales up to a power of two
	History    int       // delayed: steps remembered; default: 1024
	Algorithm  Algorithm // delayed
	Overflow   Overflow  // static
	Scale      float32   // static
}

// NewScaler makes a fresh scaler.
func (ctx *Context) NewScaler(desc ScalerDesc) (*Scaler, error) {
	c := begin("Context.NewScaler")
	defer c.end()
	self := c.context(ctx)
	c.setScalerDesc(desc)
	return c.newScaler(func(made **C.fp8rt_scaler) C.fp8rt_status {
		return C.fp8rt_scaler_create(self, &c.scalerDesc, made, &c.failure)
	})
}

// WrapScaler makes a scaler over borrowed state, as it stands: see [Scaler.State]. With address 0
// it is a placeholder, except that a dynamic scaler can quantize without any state.
func (ctx *Context) WrapScaler(desc ScalerDesc, stateAddress uintptr) (*Scaler, error) {
	c := begin("Context.WrapScaler")
	defer c.end()
	self := c.context(ctx)
	c.setScalerDesc(desc)
	return c.newScaler(func(made **C.fp8rt_scaler) C.fp8rt_status {
		return C.fp8rt_scaler_wrap(self, &c.scalerDesc, C.uint64_t(stateAddress), made, &c.failure)
	})
}

// Close releases the scaler.
func (s *Scaler) Close() error { return s.handle().close() }

// Describe returns the scaler's description, with defaults filled in.
func (s *Scaler) Describe() (ScalerDesc, error) {
	c := begin("Scaler.Describe")
	defer c.end()
	self := c.scaler("the scaler", s)
	if c.err != nil {
		return ScalerDesc{}, c.err
	}
	d := &c.scalerDesc
	d.struct_size = C.sizeof_fp8rt_scaler_desc
	err := c.check(C.fp8rt_scaler_describe(self, d, &c.failure))
	return ScalerDesc{
		Scaling:    Scaling(d.scaling),
		Format:     DType(d.format),
		Margin:     int(d.margin),
		PowerOfTwo: d.power_of_two != 0,
		History:    int(d.history),
		Algorithm:  Algorithm(d.algorithm),
		Overflow:   Overflow(d.overflow),
		Scale:      float32(d.scale),
	}, err
}

// SetAddress points a borrowing scaler at other state. It is refused while s belongs to a group,
// and may not overlap another use of s.
func (s *Scaler) SetAddress(stateAddress uintptr) error {
	c := begin("Scaler.SetAddress")
	defer c.end()
	self := (*C.fp8rt_scaler)(c.hold("the scaler", s.handle(), alone))
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_scaler_set_address(self, C.uint64_t(stateAddress), &c.failure))
}

func (s *Scaler) handle() *handle {
	if s == nil {
		return nil
	}
	return s.scaler
}

func (c *call) scaler(name string, s *Scaler) *C.fp8rt_scaler {
	return (*C.fp8rt_scaler)(c.hold(name, s.handle(), shared))
}

func (c *call) optionalScaler(name string, s *Scaler) *C.fp8rt_scaler {
	if s == nil {
		return nil
	}
	return c.scaler(name, s)
}

func (c *call) setScalerDesc(d ScalerDesc) {
	c.scalerDesc = C.fp8rt_scaler_desc{
		struct_size:  C.sizeof_fp8rt_scaler_desc,
		scaling:      C.fp8rt_scaling(d.Scaling),
		format:       C.fp8rt_dtype(d.Format),
		margin:       c.int32("Margin", d.Margin),
		power_of_two: cBool(d.PowerOfTwo),
		history:      c.int32("History", d.History),
		algorithm:    C.fp8rt_algorithm(d.Algorithm),
		overflow:     C.fp8rt_overflow(d.Overflow),
		scale:        C.float(d.Scale),
	}
}

func (c *call) newScaler(create func(**C.fp8rt_scaler) C.fp8rt_status) (*Scaler, error) {
	if c.err != nil {
		return nil, c.err
	}
	var made *C.fp8rt_scaler
	if err := c.check(create(&made)); err != nil {
		return nil, err
	}
	return &Scaler{c.adopt(unsafe.Pointer(made), func(p unsafe.Pointer) {
		C.fp8rt_scaler_destroy((*C.fp8rt_scaler)(p))
	})}, nil
}
