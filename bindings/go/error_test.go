package fp8rt

import (
	"errors"
	"fmt"
	"sync"
	"testing"
)

func TestEachGoroutineGetsItsOwnErrorText(t *testing.T) {
	f := onDefaultDevice(t)
	b, out := f.empty(E4M3FN, 1, 1, BlockTensor), f.zeros(1, 1)
	var group sync.WaitGroup
	for i := range 64 {
		a := f.empty(E4M3FN, 1, 1000+i, BlockTensor)
		group.Add(1)
		go func() {
			defer group.Done()
			for n := 0; n < 200 && !t.Failed(); n++ {
				wantError(t, Matmul(Run{}, a, b, out, nil), ErrInvalid, fmt.Sprintf("a is 1x%d ", 1000+i))
			}
		}()
	}
	group.Wait()
}

func TestErrorsMatchTheirStatusAlone(t *testing.T) {
	f := onCPU(t)
	a, b := f.empty(E4M3FN, 2, 2, BlockColumn), f.empty(E4M3FN, 2, 2, BlockTensor)
	err := fmt.Errorf("wrapped: %w", Matmul(Run{}, a, b, f.zeros(2, 2), nil))
	wantError(t, err, ErrUnsupported, "fp8rt_matmul: ")
	wantError(t, err, errors.ErrUnsupported, "")
	wantEqual(t, "a match with ErrInvalid", errors.Is(err, ErrInvalid), false)
	wantEqual(t, "a match of ErrInvalid", errors.Is(ErrInvalid, errors.ErrUnsupported), false)
	wantEqual(t, "the status's text", ErrOutOfMemory.Error(), "fp8rt: out of memory")
}

func TestArgumentsThatCWouldMisread(t *testing.T) {
	f := onCPU(t)
	x, q, s := f.zeros(2, 2), f.empty(E4M3FN, 2, 2, BlockTensor), f.scaler(ScalerDesc{Format: E4M3FN})
	open := func(options ContextOptions) error { return errorOf(NewContext(&options)) }
	other := onCPU(t)
	for text, err := range map[string]error{
		"Device has a NUL at byte 3":    open(ContextOptions{Device: "cpu\x00:1"}),
		"OfflineArchitecture has a NUL": open(ContextOptions{OfflineArchitecture: "\x00"}),
		"CacheDir has a NUL":            open(ContextOptions{CacheDir: "a\x00"}),
		"CompilerPath has a NUL":        errorOf(DescribeSystem(&ContextOptions{CompilerPath: "\x00"})),
		"Matmul: Config has a NUL":      Matmul(Run{}, q, q, x, &MatmulOptions{Config: "\x00"}),
		"Quantize: Config has a NUL":    s.Quantize(Run{}, x, q, &QuantizeOptions{Config: "\x00"}),
		"kernels has a NUL":             f.Compile("a", "\x00"),
		"CacheEntries: dir has a NUL":   errorOf(CacheEntries("\x00")),
		"ClearCache: dir has a NUL":     ClearCache(t.TempDir()+"\x00", CacheKernels),
		"CacheLimitBytes is -1":         open(ContextOptions{CacheLimitBytes: -1}),
		"CPUThreads is 4294967297":      open(ContextOptions{CPUThreads: 1<<32 + 1}),
		"Margin is 4294967296":          errorOf(f.NewScaler(ScalerDesc{Format: E5M2, Margin: 1 << 32})),
		"has 3 elements, but a 2x2":     Upload(Run{}, x, make([]float32, 3)),
		"has 0 elements":                Download(Run{}, x, []float32(nil)),
		"2-byte elements":               Upload(Run{}, x, make([]uint16, 8)),
		"one dense row of uint8":        Dequantize(Run{Workspace: x}, q, x),
		"stream belongs to another":     Dequantize(Run{Stream: must(other.NewStream())(t)}, q, x),
		"workspace belongs to another":  Dequantize(Run{Workspace: other.empty(Uint8, 1, 8, 0)}, q, x),
		"scalers[1] is nil":             errorOf(f.NewGroup(s, nil)),
		"Bias is nil or a zero value":   Matmul(Run{}, q, q, x, &MatmulOptions{Bias: new(Tensor)}),
		"fp8rt_scaler_load: ":           errorOf(f.LoadScaler(nil)),
		"record is nil":                 errorOf(must(f.NewStream())(t).Capture(nil)),
		"ctx is nil":                    errorOf(must(f.NewPlan())(t).Tune(nil, nil)),
	} {
		wantError(t, err, ErrInvalid, text)
	}
}
