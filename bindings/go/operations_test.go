package fp8rt

import "testing"

func TestQuantizeOptions(t *testing.T) {
	f := onDefaultDevice(t)
	x, amax := f.floats(2, 3, 1, 2, -7, 0, 14, 1), f.zeros(2, 1)
	check(t, Amax(Run{}, x, BlockRow, amax))
	wantSlice(t, "the amaxes", f.values(amax), 7, 14)

	q, qT := f.empty(E4M3FN, 2, 3, BlockRow), f.empty(E4M3FN, 3, 2, BlockRow)
	options := &QuantizeOptions{OutTransposed: qT, Amax: amax, AmaxTransposed: f.floats(3, 1, 448, 224, 112)}
	check(t, f.scaler(ScalerDesc{Format: E4M3FN}).Quantize(Run{}, x, q, options))
	wantSlice(t, "the values", f.values(q), 1, 2, -7, 0, 14, 1)
	wantSlice(t, "the transposed values", f.values(qT), 1, 0, 2, 14, -7, 1)
	wantSlice(t, "their scales", f.values(must(qT.Scales())(t)), 1, 0.5, 0.25)

	fnuz := f.empty(E4M3FNUZ, 2, 3, BlockRow)
	check(t, Copy(Run{}, q, fnuz))
	wantSlice(t, "the copy", f.values(fnuz), 1, 2, -7, 0, 14, 1)
}

func TestMatmulOptions(t *testing.T) {
	f := onDefaultDevice(t)
	a := f.quantized(f.scaler(ScalerDesc{Format: E4M3FN}), f.floats(2, 3, 1, 2, 4, 0, -1, 2), BlockTensor)
	b, y := must(a.Transposed())(t), f.floats(2, 2, 100, 200, 300, 400)
	check(t, Matmul(Run{}, a, b, y, &MatmulOptions{Accumulate: true, Bias: f.floats(1, 2, 10, 20)}))
	wantNear(t, "the sum", f.values(y), []float32{131, 226, 316, 425})

	q, unit := f.empty(E4M3FN, 2, 2, BlockTensor), f.scaler(ScalerDesc{Scaling: Static, Format: E4M3FN, Scale: 1})
	check(t, Matmul(Run{}, a, b, q, &MatmulOptions{OutScaler: unit, Bias: f.floats(1, 2, 1, 2)}))
	wantSlice(t, "the FP8 result", f.values(q), 22, 8, 7, 7)
}

func TestMXFP8(t *testing.T) {
	f := onDefaultDevice(t)
	q := f.quantized(f.scaler(ScalerDesc{Format: E4M3FN}), f.floats(2, 2, 448, 0, 0, 896), Block1x32)
	scales, y := make([]byte, 2), f.zeros(2, 2)
	check(t, Download(Run{}, must(q.Scales())(t), scales))
	wantSlice(t, "the scales", scales, 127, 128)
	check(t, Matmul(Run{}, q, must(q.Transposed())(t), y, nil))
	wantSlice(t, "the product", f.values(y), 448*448, 0, 0, 896*896)
}

func TestWeightOnlyMatmul(t *testing.T) {
	f := onDefaultDevice(t)
	w := f.quantized(f.scaler(ScalerDesc{Format: E4M3FN}), f.floats(2, 3, 1, 2, 4, 0, -1, 2), BlockTensor)
	x, y := f.empty(BFloat16, 1, 3, BlockTensor), f.zeros(1, 2)
	check(t, Copy(Run{}, f.floats(1, 3, 1, 0, 17), x))
	check(t, Matmul(Run{}, x, must(w.Transposed())(t), y, nil))
	wantNear(t, "the product", f.values(y), []float32{69, 34})
}

func TestEpilogue(t *testing.T) {
	f := onDefaultDevice(t)
	x := f.floats(2, 3, 1, 2, 4, 0, -1, 2)
	a := f.quantized(f.scaler(ScalerDesc{Format: E4M3FN}), x, BlockTensor)
	residual, y := f.floats(2, 2, 100, 1, 10, 20), f.zeros(2, 2)
	alpha, beta, relu := float32(-2), float32(3), ReLU
	options := MatmulOptions{Residual: residual, Alpha: &alpha, Beta: &beta, Activation: &relu}
	check(t, Matmul(Run{}, a, must(a.Transposed())(t), y, &options))
	wantNear(t, "the matmul", f.values(y), []float32{258, 0, 18, 50})
	check(t, Linear{}.ForwardWithResidual(Run{}, x, x, nil, y, y, Saved{}))
	wantNear(t, "the layer", f.values(y), []float32{279, 6, 24, 55})
}

func TestLinear(t *testing.T) {
	const m, n, k = 5, 50, 200
	f := onDefaultDevice(t)
	x, w, g := powersOfTwo(1, m*k), powersOfTwo(2, n*k), powersOfTwo(3, m*n)
	input, weight := f.floats(m, k, x...), f.floats(n, k, w...)
	for recipe, block := range map[Recipe]Block{RecipeTensor: BlockTensor, RecipeBlock: Block128x128} {
		layer := Linear{Recipe: recipe}
		savedWeight := must(layer.DescribeSavedWeight(input, weight))(t)
		wantEqual(t, "the saved weight's block", savedWeight.Block, block)
		saved := Saved{
			Input:  must(f.NewTensor(must(layer.DescribeSavedInput(input, weight))(t)))(t),
			Weight: must(f.NewTensor(savedWeight))(t),
		}
		y, out := f.zeros(m, n), Gradients{Input: f.zeros(m, k), Weight: f.zeros(n, k), Bias: f.zeros(1, n)}
		check(t, layer.Forward(Run{}, input, weight, nil, y, saved))
		check(t, layer.Backward(Run{}, f.floats(m, n, g...), saved, out))
		wantNear(t, "y", f.values(y), product(x, transpose(w, n, k), m, n, k))
		wantNear(t, "x's gradient", f.values(out.Input), product(g, w, m, k, n))
		wantNear(t, "the weight's gradient", f.values(out.Weight), product(transpose(g, m, n), x, n, k, m))

		layer.Accumulate = true
		check(t, layer.Backward(Run{}, f.floats(m, n, g...), Saved{}, Gradients{Bias: out.Bias}))
		wantNear(t, "twice the bias's gradient", f.values(out.Bias), product([]float32{2, 2, 2, 2, 2}, g, 1, n, m))
	}
}

func TestLinearGivesEachScalerItsOperand(t *testing.T) {
	f := onCPU(t)
	layer := Linear{InputScaler: f.scaler(delayed), WeightScaler: f.scaler(delayed), GradientScaler: f.scaler(delayed)}
	saved, y := Saved{Weight: f.empty(E4M3FN, 1, 1, BlockTensor)}, f.zeros(1, 1)
	check(t, layer.Forward(Run{}, f.floats(1, 1, 2), f.floats(1, 1, 3), f.floats(1, 1, 10), y, saved))
	check(t, layer.Backward(Run{}, f.floats(1, 1, 5), saved, Gradients{Input: f.zeros(1, 1)}))
	wantNear(t, "y", f.values(y), []float32{16})

	group, amaxes := must(f.NewGroup(layer.InputScaler, layer.WeightScaler, layer.GradientScaler))(t), f.zeros(1, 3)
	check(t, group.Gather(Run{}, amaxes))
	wantSlice(t, "the amaxes", f.values(amaxes), 2, 3, 5)
}

func TestOperationsDoNotAllocate(t *testing.T) {
	f := onCPU(t)
	x, q, s := f.zeros(2, 2), f.empty(E4M3FN, 2, 2, BlockTensor), f.scaler(ScalerDesc{Format: E4M3FN})
	run := Run{Stream: must(f.NewStream())(t), Workspace: f.empty(Uint8, 1, 1<<20, BlockTensor)}
	bias, y, host := f.zeros(1, 2), f.zeros(2, 2), make([]float32, 4)
	for name, operation := range map[string]func() error{
		"Upload":     func() error { return Upload(run, x, host) },
		"Quantize":   func() error { return s.Quantize(run, x, q, nil) },
		"Matmul":     func() error { return Matmul(run, q, q, y, &MatmulOptions{Bias: bias}) },
		"Forward":    func() error { return Linear{}.Forward(run, x, q, bias, y, Saved{}) },
		"Norm":       func() error { return Norm{Weight: bias}.Forward(run, x, nil, nil, Output{Scaler: s, Quantized: q}) },
		"Activation": func() error { return Activation{}.Forward(run, x, x, Output{Values: y}) },
		"Download":   func() error { return Download(run, y, host) },
	} {
		// The mean is rounded down, which hides the records that the race detector's pool drops.
		wantEqual(t, "the allocations of "+name, testing.AllocsPerRun(500, func() { check(t, operation()) }), 0)
	}
}
