package fp8rt

import (
	"math"
	"testing"
)

var delayed = ScalerDesc{Scaling: Delayed, Format: E4M3FN, History: 2}

func TestScalerDescriptions(t *testing.T) {
	f := onDefaultDevice(t)
	for _, desc := range []ScalerDesc{
		{Scaling: Delayed, Format: E5M2, Margin: 3, PowerOfTwo: true, History: 7, Algorithm: AlgorithmMostRecent},
		{Scaling: Static, Format: E4M3FNUZ, Overflow: OverflowNaN, Scale: 0.25},
	} {
		wantEqual(t, "the description", must(f.scaler(desc).Describe())(t), desc)
	}
}

func TestDelayedScalerSteps(t *testing.T) {
	f := onDefaultDevice(t)
	s := f.scaler(delayed)
	state := must(s.State())(t)

	check(t, s.Quantize(Run{}, f.floats(1, 2, 3, -7), nil, nil))
	wantSlice(t, "after observing", f.values(state), 0, 0, 7, 0, 0, 0)
	check(t, s.Update(Run{}, nil))
	wantSlice(t, "after an update", f.values(state), 1.0/64, 64, 0, 0, 7, 0)
	check(t, s.Update(Run{}, f.floats(1, 1, 14)))
	wantSlice(t, "after a given amax", f.values(state), 1.0/32, 32, 0, 0, 14, 7)
	check(t, s.SetFrozen(Run{}, true))
	check(t, s.Reset(Run{}))
	wantSlice(t, "frozen and reset", f.values(state), 0, 0, 0, 1, 0, 0)
	check(t, s.SetFrozen(Run{}, false))
	wantEqual(t, "the frozen flag", f.values(state)[StateFrozen], 0)
}

func TestBorrowedScalerState(t *testing.T) {
	f := onDefaultDevice(t)
	first, second := f.floats(1, 6, 1, 1, 1, 1, 1, 1), f.floats(1, 6, 0, 0, 7, 0, 0, 0)
	s := must(f.WrapScaler(delayed, must(first.Describe())(t).Address))(t)
	check(t, s.Initialize(Run{}))
	check(t, s.SetAddress(must(second.Describe())(t).Address))
	check(t, s.Update(Run{}, nil))
	wantSlice(t, "the first state", f.values(first), 0, 0, 0, 0, 0, 0)
	wantEqual(t, "the second's history", f.values(second)[StateHistory], 7)
}

func TestGroup(t *testing.T) {
	f := onDefaultDevice(t)
	var scalers []*Scaler
	var amaxes []float32
	for i := range 20 { // More than a call has room for.
		scalers, amaxes = append(scalers, f.scaler(delayed)), append(amaxes, float32(i+1))
		check(t, scalers[i].Quantize(Run{}, f.floats(1, 2, 0, amaxes[i]), nil, nil))
	}
	group, gathered := must(f.NewGroup(scalers...))(t), f.zeros(1, 20)
	check(t, group.Gather(Run{}, gathered))
	wantSlice(t, "the amaxes", f.values(gathered), amaxes...)

	amaxes[19] = 99
	check(t, group.Update(Run{}, f.floats(1, 20, amaxes...)))
	for i, s := range scalers {
		wantEqual(t, "a history", f.values(must(s.State())(t))[StateHistory], amaxes[i])
	}
}

func TestAStaleScaleIsNotUsed(t *testing.T) {
	f := onDefaultDevice(t)
	s, x, q := f.scaler(delayed), f.floats(1, 1, 8*448), f.empty(E4M3FN, 1, 1, BlockTensor)
	check(t, s.Update(Run{}, f.floats(1, 1, 448)))
	for range 1025 {
		check(t, s.Quantize(Run{}, x, q, nil))
	}
	wantSlice(t, "the value", f.values(q), 8*448)
}

func TestAStaticGradientScalerShowsItsOverflow(t *testing.T) {
	f := onDefaultDevice(t)
	s, gradX := f.scaler(ScalerDesc{Scaling: Static, Format: E4M3FN, Scale: 1}), f.zeros(1, 1)
	saved := Saved{Weight: f.quantized(s, f.floats(1, 1, 1), BlockTensor)}
	check(t, Linear{GradientScaler: s}.Backward(Run{}, f.floats(1, 1, 1000), saved, Gradients{Input: gradX}))
	wantEqual(t, "whether it is NaN", math.IsNaN(float64(f.values(gradX)[0])), true)
}
