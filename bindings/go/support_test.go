package fp8rt

import (
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// must(f())(t) is f's value, which is closed after the test if it can be.
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		check(t, err)
		if closer, ok := any(value).(io.Closer); ok {
			t.Cleanup(func() { closer.Close() })
		}
		return value
	}
}

func errorOf[T any](_ T, err error) error { return err }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err, target error, text string) {
	t.Helper()
	var failure *Error
	if !errors.Is(err, target) || !errors.As(err, &failure) || !strings.Contains(failure.Message, text) {
		t.Errorf("got error %v, want %q with %q", err, target, text)
	}
}

func wantEqual[T comparable](t *testing.T, name string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %+v, want %+v", name, got, want)
	}
}

func wantSlice[E comparable](t *testing.T, name string, got []E, want ...E) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("%s is %v, want %v", name, got, want)
	}
}

// wantNear applies the limit on a GPU's matmul.
func wantNear(t *testing.T, name string, got, want []float32) {
	t.Helper()
	var difference, norm float64
	for i := range want {
		difference = math.Hypot(difference, float64(got[i]-want[i]))
		norm = math.Hypot(norm, float64(want[i]))
	}
	if !(difference <= 1e-3*norm) {
		t.Errorf("%s has a relative error of %g", name, difference/norm)
	}
}

// inCheckout finds a file of the repository from any folder inside it.
func inCheckout(t *testing.T, path string) string {
	t.Helper()
	for folder := must(os.Getwd())(t); ; folder = filepath.Dir(folder) {
		if _, err := os.Stat(filepath.Join(folder, "tests/vectors")); err == nil {
			return filepath.Join(folder, path)
		}
		if folder == filepath.Dir(folder) {
			t.Skip("this test needs a checkout of fp8rt")
		}
	}
}

// A fixture is a context whose helpers fail the test, and use the default stream.
type fixture struct {
	*Context
	t *testing.T
}

func onDefaultDevice(t *testing.T) fixture { return fixture{must(NewContext(nil))(t), t} }

func onCPU(t *testing.T) fixture {
	return fixture{must(NewContext(&ContextOptions{Device: "cpu"}))(t), t}
}

func (f fixture) empty(dtype DType, rows, cols int, block Block) *Tensor {
	f.t.Helper()
	return must(f.NewTensor(TensorDesc{DType: dtype, Rows: rows, Cols: cols, Block: block}))(f.t)
}

func (f fixture) zeros(rows, cols int) *Tensor {
	f.t.Helper()
	return f.floats(rows, cols, make([]float32, rows*cols)...)
}

func (f fixture) floats(rows, cols int, values ...float32) *Tensor {
	f.t.Helper()
	x := f.empty(Float32, rows, cols, BlockTensor)
	check(f.t, Upload(Run{}, x, values))
	return x
}

func (f fixture) scaler(desc ScalerDesc) *Scaler {
	f.t.Helper()
	return must(f.NewScaler(desc))(f.t)
}

func (f fixture) quantized(s *Scaler, x *Tensor, block Block) *Tensor {
	f.t.Helper()
	desc := must(x.Describe())(f.t)
	q := f.empty(must(s.Describe())(f.t).Format, desc.Rows, desc.Cols, block)
	check(f.t, s.Quantize(Run{}, x, q, nil))
	return q
}

func (f fixture) bytes(x *Tensor) []byte {
	f.t.Helper()
	desc := must(x.Describe())(f.t)
	bytes := make([]byte, desc.elements()*desc.DType.Size())
	check(f.t, Download(Run{}, x, bytes))
	return bytes
}

// values downloads a float32 tensor, or dequantizes an FP8 one.
func (f fixture) values(x *Tensor) []float32 {
	f.t.Helper()
	desc := must(x.Describe())(f.t)
	if desc.DType != Float32 {
		out := f.zeros(desc.Rows, desc.Cols)
		check(f.t, Dequantize(Run{}, x, out))
		x = out
	}
	values := make([]float32, desc.elements())
	check(f.t, Download(Run{}, x, values))
	return values
}

// powersOfTwo returns values that every FP8 format holds exactly, whatever the block.
func powersOfTwo(seed uint64, count int) []float32 {
	random := rand.New(rand.NewPCG(seed, 0))
	values := make([]float32, count)
	for i := range values {
		values[i] = []float32{-4, -2, -1, 0, 1, 2, 4}[random.IntN(7)]
	}
	return values
}

// product returns a[m, k] @ b[k, n].
func product(a, b []float32, m, n, k int) []float32 {
	out := make([]float32, m*n)
	for i := range out {
		for j := range k {
			out[i] += a[i/n*k+j] * b[j*n+i%n]
		}
	}
	return out
}

func transpose(a []float32, rows, cols int) []float32 {
	out := make([]float32, len(a))
	for i, value := range a {
		out[i%cols*rows+i/cols] = value
	}
	return out
}
