package fp8rt

import "testing"

func TestViews(t *testing.T) {
	f := onDefaultDevice(t)
	x := f.floats(3, 2, 1, 2, 3, 4, 5, 6)
	wantSlice(t, "the transpose", f.values(must(x.Transposed())(t)), 1, 3, 5, 2, 4, 6)
	check(t, Upload(Run{}, must(x.Rows(1, 2))(t), []float32{7, 8, 9, 0}))
	wantSlice(t, "x", f.values(x), 1, 2, 7, 8, 9, 0)
	wantError(t, errorOf(x.Rows(2, 2)), ErrInvalid, "fp8rt_tensor_view_rows")
}

func TestSixteenBitSlices(t *testing.T) {
	type bits uint16
	f := onCPU(t)
	for dtype, oneAndTwo := range map[DType][]bits{Float16: {0x3c00, 0x4000}, BFloat16: {0x3f80, 0x4000}} {
		x, got := f.empty(dtype, 1, 2, BlockTensor), make([]bits, 2)
		check(t, Upload(Run{}, x, oneAndTwo))
		check(t, Download(Run{}, x, got))
		wantSlice(t, "the bits", got, oneAndTwo...)
		q := f.quantized(f.scaler(ScalerDesc{Format: E4M3FN, PowerOfTwo: true}), x, BlockTensor)
		wantSlice(t, "the values", f.values(q), 1, 2)
	}
}

func TestEmptySlices(t *testing.T) {
	f := onDefaultDevice(t)
	wantSlice(t, "an empty tensor", f.values(f.floats(0, 5)))
}

// cgo panics if it is made to check the whole of such a struct.
func TestSlicesBesideGoPointers(t *testing.T) {
	f := onCPU(t)
	s := f.scaler(ScalerDesc{Format: E5M2})
	host := &struct {
		pointer *int
		values  [2]float32
		saved   [256]byte
	}{pointer: new(int), values: [2]float32{1, 2}}

	x := f.floats(1, 2, host.values[:]...)
	check(t, Download(Run{}, must(x.Transposed())(t), host.values[:]))
	wantEqual(t, "the values", host.values, [2]float32{1, 2})
	saved := append(host.saved[:0], must(s.Save(Run{}))(t)...)
	check(t, must(f.LoadScaler(saved))(t).Restore(Run{}, saved))
}

func TestBorrowing(t *testing.T) {
	f := onDefaultDevice(t)
	first, second := f.floats(1, 4, 1, 2, 3, 4), f.floats(1, 4, 5, 6, 7, 8)
	desc := TensorDesc{DType: Float32, Rows: 2, Cols: 2, RowStride: 1, ColStride: 2}
	desc.Address = must(first.Describe())(t).Address
	x := must(f.WrapTensor(desc))(t)
	wantEqual(t, "the description", must(x.Describe())(t), desc)
	wantSlice(t, "the first memory", f.values(x), 1, 3, 2, 4)
	check(t, x.SetAddress(must(second.Describe())(t).Address, 0))
	wantSlice(t, "the second memory", f.values(x), 5, 7, 6, 8)
}

func TestLayOutAgreesWithNewTensor(t *testing.T) {
	f := onDefaultDevice(t)
	asked := TensorDesc{DType: E5M2, Rows: 130, Cols: 300, Layout: ColumnMajor, Block: Block128x128}
	laidOut, bytes, scalesBytes, err := asked.LayOut()
	check(t, err)
	if laidOut.RowStride != 1 || bytes < 130*300 || scalesBytes < 2*3*4 || scalesBytes >= bytes {
		t.Errorf("got %+v, %d bytes and %d of scales", laidOut, bytes, scalesBytes)
	}
	made := must(must(f.NewTensor(asked))(t).Describe())(t)
	x := must(f.WrapTensor(laidOut))(t)
	check(t, x.SetAddress(made.Address, made.ScalesAddress))
	wantEqual(t, "the description", must(x.Describe())(t), made)
}

func TestElementsRepeatOnlyIfAskedTo(t *testing.T) {
	f := onDefaultDevice(t)
	desc := TensorDesc{DType: Float32, Rows: 2, Cols: 2, ColStride: 1}
	desc.Address = must(f.floats(1, 2, 1, 2).Describe())(t).Address
	wantError(t, errorOf(f.WrapTensor(desc)), ErrInvalid, "row_stride is 0")
	desc.Layout = Broadcast
	twice := must(f.WrapTensor(desc))(t)
	wantEqual(t, "the description", must(twice.Describe())(t), desc)
	wantSlice(t, "the values", f.values(twice), 1, 2, 1, 2)
}

func TestRowsThatShareAScaleAreNoOutput(t *testing.T) {
	f := onDefaultDevice(t)
	s := f.scaler(ScalerDesc{Format: E4M3FN, PowerOfTwo: true})
	q := f.quantized(s, f.floats(2, 1, 1, 2), BlockTensor)
	wantError(t, s.Quantize(Run{}, f.floats(1, 1, 100), must(q.Rows(1, 1))(t), nil), ErrInvalid, "shares a scale")
	wantSlice(t, "the values", f.values(q), 1, 2)
}
