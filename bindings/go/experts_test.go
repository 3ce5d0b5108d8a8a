package fp8rt

import "testing"

func (f fixture) stack(matrices, rows, cols int, values ...float32) *Tensor {
	f.t.Helper()
	x := must(f.NewTensor(TensorDesc{DType: Float32, Matrices: matrices, Rows: rows, Cols: cols}))(f.t)
	check(f.t, Upload(Run{}, x, values))
	return x
}

func (f fixture) offsets(values ...int32) *Tensor {
	f.t.Helper()
	x := f.empty(Int32, 1, len(values), BlockTensor)
	check(f.t, Upload(Run{}, x, values))
	return x
}

// grouped has groups of two rows, none and two, and then an unused row.
type grouped struct{ ends, counts, x, weight, y, gradY, gradWeight *Tensor }

func (f fixture) grouped() grouped {
	return grouped{
		ends:       f.offsets(2, 2, 5),
		counts:     f.offsets(2, 0, 2),
		x:          f.floats(5, 2, 1, 2, 4, 0, -1, 2, 2, 2, 64, 64),
		weight:     f.stack(3, 1, 2, 1, 2, 4, 4, 2, -1),
		y:          f.floats(5, 1, 7, 7, 7, 7, 7),
		gradY:      f.floats(5, 1, 1, 2, -1, 4, 4),
		gradWeight: f.stack(3, 1, 2, 7, 7, 7, 7, 7, 7),
	}
}

func TestStacksHaveViewsAndStrides(t *testing.T) {
	f := onDefaultDevice(t)
	whole := f.stack(3, 1, 2, 1, 2, 3, 4, 5, 6)
	wantSlice(t, "the last two", f.values(must(whole.Matrices(1, 2))(t)), 3, 4, 5, 6)
	wantError(t, errorOf(whole.Matrices(2, 2)), ErrInvalid, "3 matrices")
	wantError(t, Upload(Run{}, whole, []float32{1, 2}), ErrInvalid, "3x1x2 float32 tensor needs 6")

	desc := must(whole.Describe())(t)
	desc.Matrices, desc.MatrixStride = 2, 2*desc.MatrixStride
	wantSlice(t, "every other one", f.values(must(f.WrapTensor(desc))(t)), 1, 2, 5, 6)
}

func TestIntegersAndFloatsDoNotPassForEachOther(t *testing.T) {
	f := onCPU(t)
	wantError(t, Upload(Run{}, f.offsets(1), []float32{1}), ErrInvalid, "float32 elements, but the tensor is int32")
	wantError(t, Download(Run{}, f.zeros(1, 1), []int32{0}), ErrInvalid, "int32 elements, but the tensor is float32")
}

func TestMatmulTakesStacksRaggedRowsAndRaggedK(t *testing.T) {
	for name, block := range map[string]Block{"tensor": BlockTensor, "row": BlockRow, "block": Block1x128} {
		t.Run(name, func(t *testing.T) {
			f := onDefaultDevice(t)
			in, exact := f.grouped(), f.scaler(ScalerDesc{Format: E4M3FN, PowerOfTwo: true})
			w := must(f.NewTensor(TensorDesc{DType: E4M3FN, Matrices: 3, Rows: 1, Cols: 2, Block: block}))(t)
			check(t, exact.Quantize(Run{}, in.weight, w, nil))
			wT, squares := must(w.Transposed())(t), f.stack(3, 1, 1, 0, 0, 0)
			check(t, Matmul(Run{}, w, wT, squares, nil))
			wantSlice(t, "the batched product", f.values(squares), 5, 32, 5)

			quantized := func(x *Tensor, cols int) (rows, transposed *Tensor) {
				desc := TensorDesc{DType: E4M3FN, Rows: 5, Cols: cols, Block: block}
				rows, transposed = must(f.NewTensor(desc))(t), must(f.NewTensor(desc.PaddedTranspose(3)))(t)
				options := QuantizeOptions{OutTransposed: transposed, Ends: in.ends, Counts: in.counts}
				check(t, exact.Quantize(Run{}, x, rows, &options))
				return rows, transposed
			}
			q, xT := quantized(in.x, 2)
			_, gradYT := quantized(in.gradY, 1)

			options := MatmulOptions{Ends: in.ends, Counts: in.counts, ExpectedRows: 4, KeepUnusedRows: true}
			check(t, Matmul(Run{}, q, wT, in.y, &options))
			wantSlice(t, "y, with its unused row kept", f.values(in.y), 5, 4, -4, 2, 7)
			options.KeepUnusedRows = false
			check(t, Matmul(Run{}, q, wT, in.y, &options))
			wantSlice(t, "y", f.values(in.y), 5, 4, -4, 2, 0)

			options.RaggedK, options.TotalRows = true, 5
			check(t, Matmul(Run{}, gradYT, must(xT.Transposed())(t), in.gradWeight, &options))
			wantSlice(t, "the weight's gradient", f.values(in.gradWeight), 9, 2, 0, 0, 9, 6)
		})
	}
}

func TestGroupedLinear(t *testing.T) {
	for name, recipe := range map[string]Recipe{"tensor": RecipeTensor, "row": RecipeRow, "block": RecipeBlock} {
		t.Run(name, func(t *testing.T) {
			f := onDefaultDevice(t)
			in := f.grouped()
			layer := Linear{Recipe: recipe, Ends: in.ends, Counts: in.counts, ExpectedRows: 4}
			saved := Saved{
				Input:  must(f.NewTensor(must(layer.DescribeSavedInput(in.x, in.weight))(t)))(t),
				Weight: must(f.NewTensor(must(layer.DescribeSavedWeight(in.x, in.weight))(t)))(t),
			}
			check(t, layer.Forward(Run{}, in.x, in.weight, f.floats(3, 1, 10, 20, 30), in.y, saved))
			wantNear(t, "y", f.values(in.y), []float32{15, 14, 26, 32, 0})

			out := Gradients{Input: f.zeros(5, 2), Weight: in.gradWeight, Bias: f.zeros(3, 1)}
			check(t, layer.Backward(Run{}, in.gradY, saved, out))
			wantNear(t, "Input", f.values(out.Input), []float32{1, 2, 2, 4, -2, 1, 8, -4, 0, 0})
			wantNear(t, "Weight", f.values(out.Weight), []float32{9, 2, 0, 0, 9, 6})
			wantNear(t, "Bias", f.values(out.Bias), []float32{3, 0, 3})
		})
	}
}

// Each scale covers one number, so FP8 rounds nothing. Expert 1 meets the clamp.
func TestExperts(t *testing.T) {
	f := onDefaultDevice(t)
	layer := Experts{
		Up: f.stack(3, 1, 1, 4, 3, 8), UpBias: f.floats(3, 1, 1, 1, 2),
		Down: f.stack(3, 1, 1, 5, 6, 7), DownBias: f.floats(3, 1, 10, 20, 30),
		Recipe: RecipeRow, Activation: ReLU, Clamp: 6.5, Accumulate: true, ExpectedRows: 3,
	}
	routing := Routing{IDs: f.empty(Int64, 2, 2, BlockTensor), Weights: f.floats(2, 2, 0.5, 2, 3, 9)}
	check(t, Upload(Run{}, routing.IDs, []int64{2, 0, 1, -1}))
	x, y, saved := f.floats(2, 1, 0.5, 2), f.zeros(2, 1), f.zeros(4, 1)
	check(t, layer.Forward(Run{}, x, routing, y, saved))
	wantNear(t, "y", f.values(y), []float32{86, 177})

	gradY, out := f.floats(2, 1, 1, 2), ExpertsGradients{
		Input: f.zeros(2, 1), Weights: f.zeros(2, 2),
		Up: f.stack(3, 1, 1, 1, 1, 1), UpBias: f.floats(3, 1, 1, 1, 1),
		Down: f.stack(3, 1, 1, 1, 1, 1), DownBias: f.floats(3, 1, 1, 1, 1),
	}
	backward := func() { check(t, layer.Backward(Run{}, gradY, x, routing, saved, out)) }
	backward()
	wantNear(t, "Input", f.values(out.Input), []float32{68, 0})
	wantNear(t, "Weights", f.values(out.Weights), []float32{72, 25, 118, 0})
	wantNear(t, "Up", f.values(out.Up), []float32{6, 1, 2.75})
	wantNear(t, "Down", f.values(out.Down), []float32{7, 40, 4})
	wantNear(t, "UpBias", f.values(out.UpBias), []float32{11, 1, 4.5})
	wantNear(t, "DownBias", f.values(out.DownBias), []float32{3, 7, 1.5})
	wantEqual(t, "the allocations", testing.AllocsPerRun(100, backward), 0)

	wantError(t, layer.Forward(Run{}, x, Routing{IDs: routing.IDs}, y, nil), ErrInvalid, "routing.Weights is nil")
}
