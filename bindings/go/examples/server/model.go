package main

import "fp8rt.invalid/fp8rt"

// A model is what the workers share. Nothing writes to it once it is loaded.
type model struct {
	weight, bias *fp8rt.Tensor
}

// loadModel quantizes the weight once, with a scale for each row.
func loadModel(ctx *fp8rt.Context, weight, bias []float32) (_ *model, err error) {
	formats, err := ctx.NativeFormats()
	if err != nil {
		return nil, err
	}
	scaler, err := ctx.NewScaler(fp8rt.ScalerDesc{Format: formats.E4M3})
	if err != nil {
		return nil, err
	}
	defer scaler.Close()
	original, err := newMatrix(ctx, outputs, inputs)
	if err != nil {
		return nil, err
	}
	defer original.Close()

	m := &model{}
	defer func() {
		if err != nil {
			m.close()
		}
	}()
	desc := fp8rt.TensorDesc{DType: formats.E4M3, Rows: outputs, Cols: inputs, Block: fp8rt.BlockRow}
	if m.weight, err = ctx.NewTensor(desc); err != nil {
		return nil, err
	}
	if m.bias, err = newMatrix(ctx, 1, outputs); err != nil {
		return nil, err
	}

	var run fp8rt.Run
	if err := fp8rt.Upload(run, original, weight); err != nil {
		return nil, err
	}
	if err := scaler.Quantize(run, original, m.weight, nil); err != nil {
		return nil, err
	}
	// An upload waits for its stream, so after this the weight is ready for every other stream.
	if err := fp8rt.Upload(run, m.bias, bias); err != nil {
		return nil, err
	}
	return m, nil
}

// forward quantizes x by rows, so that no request's values change another's scale.
func (m *model) forward(run fp8rt.Run, x, y *fp8rt.Tensor) error {
	return fp8rt.Linear{Recipe: fp8rt.RecipeRow}.Forward(run, x, m.weight, m.bias, y, fp8rt.Saved{})
}

func (m *model) close() {
	m.weight.Close()
	m.bias.Close()
}

func newMatrix(ctx *fp8rt.Context, rows, cols int) (*fp8rt.Tensor, error) {
	return ctx.NewTensor(fp8rt.TensorDesc{DType: fp8rt.Float32, Rows: rows, Cols: cols})
}
