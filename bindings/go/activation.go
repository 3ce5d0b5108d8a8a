package fp8rt

// #include <fp8rt.h>
import "C"

// An ActivationKind is an activation function.
type ActivationKind int32

// The activations.
const (
	SiLU        ActivationKind = 0 // gated, it is SwiGLU
	GELU        ActivationKind = 1 // by erf; gated, it is GeGLU
	GELUTanh    ActivationKind = 2 // GELU's approximation by tanh
	ReLU        ActivationKind = 3
	ReLUSquared ActivationKind = 4
)

// Activation is an activation, plain or gated, fused with quantizing. Its zero value is SiLU.
type Activation struct {
	Kind ActivationKind
	// Clamp, if positive, first limits x to at most this, and up to within plus or minus this.
	Clamp float32
	// Packed says that x and its gradient are [M, 2N], with the gate's columns and then up's.
	Packed bool
}

// ActivationGradients are the outputs of [Activation.Backward].
type ActivationGradients struct {
	Input Output
	Up    Output // set exactly if up is
	Y     Output // if set, gets Forward's result again, from the same read
}

// Forward writes y = activation(x), times up unless that is nil.
func (a Activation) Forward(run Run, x, up *Tensor, y Output) error {
	c := begin("Activation.Forward")
	defer c.end()
	cX, cUp, cY := c.tensor("x", x), c.optionalTensor("up", up), c.output(&c.y, yNames, y)
	c.setActivationOptions(a)
	c.setRun(run)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_activation_forward(cX, cUp, cY, &c.activationOptions, &c.run, &c.failure))
}

// Backward writes the gradients that follow from gradY, given Forward's x and up.
func (a Activation) Backward(run Run, gradY, x, up *Tensor, out ActivationGradients) error {
	c := begin("Activation.Backward")
	defer c.end()
	cGradY, cX, cUp := c.tensor("gradY", gradY), c.tensor("x", x), c.optionalTensor("up", up)
	gradX, gradUp := c.output(&c.gradX, inputNames, out.Input), c.output(&c.gradUp, upNames, out.Up)
	y := c.output(&c.y, againNames, out.Y)
	c.setActivationOptions(a)
	c.setRun(run)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_activation_backward(cGradY, cX, cUp, gradX, gradUp, y,
		&c.activationOptions, &c.run, &c.failure))
}

func (c *call) setActivationOptions(a Activation) {
	c.activationOptions = C.fp8rt_activation_options{
		struct_size: C.sizeof_fp8rt_activation_options,
		activation:  C.fp8rt_activation(a.Kind),
		clamp:       C.float(a.Clamp),
		packed:      cBool(a.Packed),
	}
}
