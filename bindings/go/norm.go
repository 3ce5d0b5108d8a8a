package fp8rt

// #include <fp8rt.h>
import "C"

// A NormKind is a way to normalize a row.
type NormKind int32

// The norms.
const (
	RMSNorm   NormKind = 0 // x / sqrt(mean(x^2) + epsilon)
	LayerNorm NormKind = 1 // the same of x - mean(x)
)

// Norm normalizes each row of x[M, N], fused with a residual and with quantizing. It holds nothing
// between calls, and its zero value is RMSNorm without a weight.
type Norm struct {
	Kind         NormKind
	Weight, Bias *Tensor // 1 x N, or nil
	Epsilon      float32 // 0 means 1e-5
	ZeroCentered bool    // multiplies by 1 + Weight, as Gemma does
	Accumulate   bool    // adds to what the gradients of the weight and the bias hold
}

// NormGradients are the outputs of [Norm.Backward]. Weight and Bias may be nil.
type NormGradients struct {
	Input        Output
	Weight, Bias *Tensor
}

// Forward writes y = norm(x + residual) * Weight + Bias, and x + residual into sum. residual and
// sum may be nil.
func (n Norm) Forward(run Run, x, residual, sum *Tensor, y Output) error {
	c := begin("Norm.Forward")
	defer c.end()
	cX, cResidual := c.tensor("x", x), c.optionalTensor("residual", residual)
	cSum, cY := c.optionalTensor("sum", sum), c.output(&c.y, yNames, y)
	c.setNormOptions(n)
	c.setRun(run)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_norm_forward(cX, cResidual, cSum, cY, &c.normOptions, &c.run, &c.failure))
}

// Backward writes the gradients that follow from gradY. x is what was normalized: Forward's sum, if
// it had a residual. gradSum, or nil, reaches x by the residual path, and is added to out.Input.
func (n Norm) Backward(run Run, gradY, x, gradSum *Tensor, out NormGradients) error {
	c := begin("Norm.Backward")
	defer c.end()
	cGradY, cX, cGradSum := c.tensor("gradY", gradY), c.tensor("x", x), c.optionalTensor("gradSum", gradSum)
	input := c.output(&c.gradX, inputNames, out.Input)
	weight, bias := c.optionalTensor("out.Weight", out.Weight), c.optionalTensor("out.Bias", out.Bias)
	c.setNormOptions(n)
	c.setRun(run)
	if c.err != nil {
		return c.err
	}
	return c.check(C.fp8rt_norm_backward(cGradY, cX, cGradSum, input, weight, bias,
		&c.normOptions, &c.run, &c.failure))
}

func (c *call) setNormOptions(n Norm) {
	c.normOptions = C.fp8rt_norm_options{
		struct_size:   C.sizeof_fp8rt_norm_options,
		norm:          C.fp8rt_norm(n.Kind),
		epsilon:       C.float(n.Epsilon),
		zero_centered: cBool(n.ZeroCentered),
		accumulate:    cBool(n.Accumulate),
		weight:        c.optionalTensor("Weight", n.Weight),
		bias:          c.optionalTensor("Bias", n.Bias),
	}
}
