package fp8rt

// #include <fp8rt.h>
import "C"

// Experts is the whole of a mixture-of-experts (MoE) layer but its router. With e = IDs[m, j],
//
//	y[m] = sum over j of Weights[m, j] * Down[e] @ activation(Up[e] @ x[m])
//
// Tokens are sorted on the device, so nothing waits and one graph serves any routing.
type Experts struct {
	// Up is a stack [G, I, H], or [G, 2I, H] with the gate's rows first, and Down is [G, H, I].
	// Either is real, or already FP8.
	Up, Down         *Tensor
	UpBias, DownBias *Tensor // a row for each expert, or nil

	Recipe       Recipe
	Activation   ActivationKind
	Clamp        float32 // as in [Activation]
	FastAccum    bool    // as in [MatmulOptions], for Forward alone
	Accumulate   bool    // adds to what the gradients of the stacks and the biases hold
	ExpectedRows int     // how many ids are expected to be in range; default: all
}

// A Routing is a router's choice of k experts for each of M tokens. Both tensors are M x k.
type Routing struct {
	IDs     *Tensor // [Int32] or [Int64]; one outside [0, G) adds nothing
	Weights *Tensor
}

// ExpertsGradients are the outputs of [Experts.Backward]. One left nil is not computed.
type ExpertsGradients struct{ Input, Weights, Up, Down, UpBias, DownBias *Tensor }

// Forward writes y, which is like x[M, H]. saved is [M * k, Up's rows] of x's dtype, or nil if
// there will be no Backward.
func (e Experts) Forward(run Run, x *Tensor, routing Routing, y, saved *Tensor) error {
	c := begin("Experts.Forward")
	defer c.end()
	cX, cY, cSaved := c.tensor("x", x), c.tensor("y", y), c.optionalTensor("saved", saved)
	ids, weights, up, down := c.experts(e, routing)
	c.setRun(run)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_experts_forward(cX, ids, weights, up, down, cY, cSaved,
		&c.expertsOptions, &c.run, &c.failure))
}

// Backward writes the gradients that follow from gradY, given Forward's x, routing and saved.
func (e Experts) Backward(run Run, gradY, x *Tensor, routing Routing, saved *Tensor, out ExpertsGradients) error {
	c := begin("Experts.Backward")
	defer c.end()
	cGradY, cX, cSaved := c.tensor("gradY", gradY), c.tensor("x", x), c.tensor("saved", saved)
	ids, weights, up, down := c.experts(e, routing)
	c.expertsGradients = C.fp8rt_experts_gradients{
		struct_size: C.sizeof_fp8rt_experts_gradients,
		x:           c.optionalTensor("out.Input", out.Input),
		weights:     c.optionalTensor("out.Weights", out.Weights),
		up:          c.optionalTensor("out.Up", out.Up),
		down:        c.optionalTensor("out.Down", out.Down),
		up_bias:     c.optionalTensor("out.UpBias", out.UpBias),
		down_bias:   c.optionalTensor("out.DownBias", out.DownBias),
	}
	c.setRun(run)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_experts_backward(cGradY, cX, ids, weights, up, down, cSaved,
		&c.expertsGradients, &c.expertsOptions, &c.run, &c.failure))
}

// experts sets the options, and returns the other tensors that both passes take.
func (c *call) experts(e Experts, r Routing) (ids, weights, up, down *C.fp8rt_tensor) {
	c.expertsOptions = C.fp8rt_experts_options{
		struct_size:   C.sizeof_fp8rt_experts_options,
		recipe:        C.fp8rt_recipe(e.Recipe),
		activation:    C.fp8rt_activation(e.Activation),
		clamp:         C.float(e.Clamp),
		fast_accum:    cBool(e.FastAccum),
		accumulate:    cBool(e.Accumulate),
		expected_rows: C.int64_t(e.ExpectedRows),
		up_bias:       c.optionalTensor("UpBias", e.UpBias),
		down_bias:     c.optionalTensor("DownBias", e.DownBias),
	}
	return c.tensor("routing.IDs", r.IDs), c.tensor("routing.Weights", r.Weights),
		c.tensor("Up", e.Up), c.tensor("Down", e.Down)
}
