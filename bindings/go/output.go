package fp8rt

// #include <fp8rt.h>
import "C"

// An Output says where a [Norm] or an [Activation] writes one result: to any of three tensors. The
// FP8 ones get exactly what [Scaler.Quantize] would make of Values.
type Output struct {
	Values                *Tensor
	Scaler                *Scaler // required with either FP8 tensor
	Quantized, Transposed *Tensor
}

// outputNames are made once, so that a call joins no strings.
type outputNames struct{ values, scaler, quantized, transposed string }

func namesOf(output string) *outputNames {
	return &outputNames{output + ".Values", output + ".Scaler", output + ".Quantized", output + ".Transposed"}
}

var yNames, inputNames, upNames, againNames = namesOf("y"), namesOf("out.Input"), namesOf("out.Up"), namesOf("out.Y")

// output fills record and returns it, or returns nil for the zero Output.
func (c *call) output(record *C.fp8rt_output, names *outputNames, o Output) *C.fp8rt_output {
	if o == (Output{}) {
		return nil
	}
	*record = C.fp8rt_output{
		struct_size: C.sizeof_fp8rt_output,
		values:      c.optionalTensor(names.values, o.Values),
		scaler:      c.optionalScaler(names.scaler, o.Scaler),
		quantized:   c.optionalTensor(names.quantized, o.Quantized),
		transposed:  c.optionalTensor(names.transposed, o.Transposed),
	}
	return record
}
