package fp8rt

import (
	"bytes"
	"os"
	"testing"
)

// The cases are those of tests/vectors/README.md.

func (f fixture) vector(name string) []byte {
	return must(os.ReadFile(inCheckout(f.t, "tests/vectors/data/"+name)))(f.t)
}

func (f fixture) input(name string, dtype DType, rows, cols int) *Tensor {
	x := f.empty(dtype, rows, cols, BlockTensor)
	check(f.t, Upload(Run{}, x, f.vector(name)))
	return x
}

func (f fixture) wantVector(name string, got []byte) {
	f.t.Helper()
	if !bytes.Equal(got, f.vector(name)) {
		f.t.Errorf("the bytes differ from %s", name)
	}
}

func (f fixture) wantQuantized(name string, q *Tensor) {
	f.t.Helper()
	f.wantVector(name+".codes", f.bytes(q))
	f.wantVector(name+".scales", f.bytes(must(q.Scales())(f.t)))
}

func TestVectorsFormats(t *testing.T) {
	f := onDefaultDevice(t)
	x := f.input("x.f32", Float32, 5, 136)
	for _, format := range []DType{E4M3FN, E5M2, E4M3FNUZ, E5M2FNUZ} {
		f.wantQuantized(format.String(), f.quantized(f.scaler(ScalerDesc{Format: format}), x, BlockRow))
	}
}

func TestVectorsProduct(t *testing.T) {
	f := onCPU(t) // A GPU's accumulator is too short for exact sums.
	s := f.scaler(ScalerDesc{Format: E4M3FN, PowerOfTwo: true})
	x := f.quantized(s, f.input("x.f32", Float32, 5, 136), Block1x128)
	w := f.quantized(s, f.input("w.bf16", BFloat16, 130, 136), Block128x128)
	y, bias := f.zeros(5, 130), f.input("bias.f32", Float32, 1, 130)
	check(t, Matmul(Run{}, x, must(w.Transposed())(t), y, &MatmulOptions{Bias: bias}))
	f.wantVector("product.f32", f.bytes(y))
}

func TestVectorsSaving(t *testing.T) {
	f := onDefaultDevice(t)
	s := f.scaler(ScalerDesc{Scaling: Delayed, Format: E5M2, History: 4, Margin: 1})
	f.quantized(s, f.input("x.f32", Float32, 5, 136), BlockTensor)
	check(t, s.Update(Run{}, nil))
	f.quantized(s, f.input("w.bf16", BFloat16, 130, 136), BlockTensor)
	f.wantVector("scaler.saved", must(s.Save(Run{}))(t))
}

func TestVectorsResuming(t *testing.T) {
	f := onDefaultDevice(t)
	loaded := must(f.LoadScaler(f.vector("scaler.saved")))(t)
	restored := f.scaler(must(loaded.Describe())(t))
	check(t, restored.Restore(Run{}, f.vector("scaler.saved")))
	for _, s := range []*Scaler{loaded, restored} {
		check(t, s.Update(Run{}, nil))
		f.wantQuantized("resumed", f.quantized(s, f.input("x.f32", Float32, 5, 136), BlockTensor))
	}
}
