package fp8rt

import (
	"context"
	"io"
	"strings"
	"testing"
)

// planMatmul plans a product of placeholders, which could not run.
func (f fixture) planMatmul(options *MatmulOptions) (*Plan, error) {
	a := must(f.WrapTensor(TensorDesc{DType: E4M3FN, Rows: 256, Cols: 256, Layout: RowMajor}))(f.t)
	y := must(f.WrapTensor(TensorDesc{DType: Float32, Rows: 256, Cols: 256, Layout: RowMajor}))(f.t)
	plan := must(f.NewPlan())(f.t)
	return plan, Matmul(Run{Plan: plan}, a, must(a.Transposed())(f.t), y, options)
}

func TestPlanSizesAWorkspace(t *testing.T) {
	f := onDefaultDevice(t)
	x, y, plan := f.floats(2, 3, 1, 2, 4, 0, -1, 2), f.zeros(2, 2), must(f.NewPlan())(t)
	forward := func(run Run) error { return Linear{}.Forward(run, x, x, nil, y, Saved{}) }
	check(t, forward(Run{Plan: plan}))
	wantSlice(t, "y after planning", f.values(y), 0, 0, 0, 0)

	wantError(t, forward(Run{Workspace: f.empty(Uint8, 1, 1, BlockTensor)}), ErrInvalid, "workspace")
	check(t, forward(Run{Workspace: f.empty(Uint8, 1, must(plan.WorkspaceBytes())(t), BlockTensor)}))
	wantNear(t, "y", f.values(y), []float32{21, 6, 6, 5})
}

func TestPlanExplainsAPinnedConfig(t *testing.T) {
	f := fixture{must(NewContext(&ContextOptions{OfflineArchitecture: "sm_90"}))(t), t}
	plan := must(f.planMatmul(nil))(t)
	configs := must(plan.Configs(SpaceExhaustive))(t)
	if likely := must(plan.Configs(SpaceDefault))(t); len(likely) == 0 || len(likely) >= len(configs) {
		t.Fatalf("the spaces have %d and %d configurations", len(likely), len(configs))
	}
	config := configs[len(configs)-1]
	usual, pinned := must(plan.Explain())(t), must(must(f.planMatmul(&MatmulOptions{Config: config}))(t).Explain())(t)
	if pinned == usual || !strings.HasSuffix(pinned, "\n") {
		t.Errorf("pinning %q turned %q into %q", config, usual, pinned)
	}
}

func TestFastAccumChoosesAnotherKernel(t *testing.T) {
	f := fixture{must(NewContext(&ContextOptions{OfflineArchitecture: "sm_90"}))(t), t}
	placeholder := func(dtype DType) *Tensor {
		return must(f.WrapTensor(TensorDesc{DType: dtype, Rows: 256, Cols: 256, Layout: RowMajor}))(t)
	}
	x, q, y := placeholder(Float32), placeholder(E4M3FN), placeholder(Float32)
	for name, operation := range map[string]func(Run, bool) error{
		"Matmul":  func(run Run, fast bool) error { return Matmul(run, q, q, y, &MatmulOptions{FastAccum: fast}) },
		"Forward": func(run Run, fast bool) error { return Linear{FastAccum: fast}.Forward(run, x, q, nil, y, Saved{}) },
	} {
		for _, fast := range []bool{false, true} {
			plan := must(f.NewPlan())(t)
			check(t, operation(Run{Plan: plan}, fast))
			if text := must(plan.Explain())(t); strings.Contains(text, "fast") != fast {
				t.Errorf("with FastAccum %v, %s would run:\n%s", fast, name, text)
			}
		}
	}
}

func TestTuneRefusesADoneContext(t *testing.T) {
	plan := must(onCPU(t).planMatmul(nil))(t)
	wantEqual(t, "the CPU's result", must(plan.Tune(t.Context(), nil))(t), TuneResult{})
	wantSlice(t, "the CPU's configurations", must(plan.Configs(SpaceDefault))(t))

	ctx, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	err := errorOf(plan.Tune(ctx, nil))
	wantError(t, err, ErrCanceled, "deadline exceeded")
	wantError(t, err, context.DeadlineExceeded, "")
}

// The CPU's tuner takes no steps, so this plays the library's part.
func TestSearchStops(t *testing.T) {
	canceled := &Error{Status: ErrCanceled}
	ctx, cancel := context.WithCancel(t.Context())
	s := &search{ctx: ctx}
	wantEqual(t, "stopping at first", s.step(TuneProgress{}), false)
	cancel()
	wantEqual(t, "stopping once canceled", s.step(TuneProgress{}), true)
	wantError(t, s.finish(canceled), context.Canceled, "context canceled")

	s = &search{ctx: t.Context(), progress: func(TuneProgress) { panic(io.EOF) }}
	wantEqual(t, "stopping after a panic", s.step(TuneProgress{}), true)
	wantEqual(t, "the panic", panicOf(func() { s.finish(canceled) }), any(io.EOF))
}

func TestTuneOnAGPU(t *testing.T) {
	f := fixture{must(NewContext(&ContextOptions{CacheDir: privateFolder(t)}))(t), t}
	if must(f.Describe())(t).Device == "cpu" {
		t.Skip("the CPU has nothing to tune")
	}
	plan := must(f.planMatmul(nil))(t)
	panicking := &TuneOptions{Progress: func(TuneProgress) { panic(io.EOF) }}
	wantEqual(t, "the panic", panicOf(func() { plan.Tune(t.Context(), panicking) }), any(io.EOF))

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var last TuneProgress
	result, err := plan.Tune(ctx, &TuneOptions{Progress: func(step TuneProgress) {
		if last = step; step.Time > 0 {
			cancel()
		}
	}})
	wantError(t, err, context.Canceled, "")
	if last.Config == "" || last.Done >= last.Total || result.Timed == 0 || result.BestTime <= 0 {
		t.Errorf("the search stopped at %+v with %+v", last, result)
	}
}
