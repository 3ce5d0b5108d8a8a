package fp8rt

import (
	"errors"
	"testing"
)

// BenchmarkMatmulCall has no rows to multiply, so it times the checks of Go and C, and cgo.
func BenchmarkMatmulCall(b *testing.B) {
	ctx, err := NewContext(&ContextOptions{Device: "cpu"})
	if err != nil {
		b.Fatal(err)
	}
	defer ctx.Close()
	x, errX := ctx.NewTensor(TensorDesc{DType: E4M3FN})
	y, errY := ctx.NewTensor(TensorDesc{DType: Float32})
	if err := errors.Join(errX, errY); err != nil {
		b.Fatal(err)
	}
	defer x.Close()
	defer y.Close()
	b.ReportAllocs()
	for b.Loop() {
		if err := Matmul(Run{}, x, x, y, nil); err != nil {
			b.Fatal(err)
		}
	}
}
