package fp8rt

import "strconv"

// A DType is the type of a tensor's elements.
type DType int32

// The plain types, the four FP8 formats, and the type of MXFP8's scales.
const (
	Float32  DType = 1
	Float16  DType = 2
	BFloat16 DType = 3
	Uint8    DType = 4 // plain bytes, such as a workspace
	Int32    DType = 5 // for offsets and ids
	Int64    DType = 6 // for ids
	E4M3FN   DType = 16
	E5M2     DType = 17
	E4M3FNUZ DType = 18
	E5M2FNUZ DType = 19
	E8M0FNU  DType = 32 // a byte e is 2^(e - 127), and 255 is NaN
)

var dtypes = map[DType]struct {
	name string
	size int
}{
	Float32: {"float32", 4}, Float16: {"float16", 2}, BFloat16: {"bfloat16", 2}, Uint8: {"uint8", 1},
	Int32: {"int32", 4}, Int64: {"int64", 8},
	E4M3FN: {"e4m3fn", 1}, E5M2: {"e5m2", 1}, E4M3FNUZ: {"e4m3fnuz", 1}, E5M2FNUZ: {"e5m2fnuz", 1},
	E8M0FNU: {"e8m0fnu", 1},
}

// String returns a name such as "e4m3fn".
func (d DType) String() string {
	if known, ok := dtypes[d]; ok {
		return known.name
	}
	return "DType(" + strconv.Itoa(int(d)) + ")"
}

// Size returns the bytes in one element, or 0 for an unknown type.
func (d DType) Size() int { return dtypes[d].size }
