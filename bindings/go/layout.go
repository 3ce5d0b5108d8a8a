package fp8rt

// #include <fp8rt.h>
import "C"

// A Block is the rectangle that one scale covers. Blocks at the edges may be partial.
type Block int32

// The blocks, as rows x columns.
const (
	BlockTensor  Block = 0
	BlockRow     Block = 1
	BlockColumn  Block = 2
	Block1x128   Block = 3
	Block128x1   Block = 4
	Block128x128 Block = 5
	Block1x32    Block = 6 // MXFP8, whose scales are E8M0FNU
	Block32x1    Block = 7
)

// A Layout says where a matrix's strides come from.
type Layout int32

// The layouts.
const (
	Strided     Layout = 0 // both strides are given; a 0 that would repeat an element is refused
	RowMajor    Layout = 1 // RowStride is the pitch, or 0 for dense
	ColumnMajor Layout = 2 // ColStride is the pitch, or 0 for dense
	Broadcast   Layout = 3 // as Strided, but a stride of 0 repeats elements; for inputs
)

// A TensorDesc describes a matrix, or a stack of them. Strides count elements.
type TensorDesc struct {
	DType                DType
	Rows, Cols           int
	Layout               Layout
	RowStride, ColStride int
	Address              uintptr // of element (0, 0), or 0 for a placeholder
	Alignment            int     // that a placeholder's address will have; default: 256

	// An FP8 tensor also has scales, of [blocks down, blocks across]: float32, or bytes for MXFP8.
	Block                            Block
	ScalesLayout                     Layout
	ScalesRowStride, ScalesColStride int
	ScalesAddress                    uintptr

	// More than 1 makes a stack [Matrices, Rows, Cols], each matrix with its own blocks and scales.
	Matrices                         int
	MatrixStride, ScalesMatrixStride int
	ScalesGroups                     int // set by [TensorDesc.PaddedTranspose]
}

// PaddedTranspose describes the OutTransposed of [Scaler.Quantize], when d describes its out and
// the rows are in so many groups.
func (d TensorDesc) PaddedTranspose(groups int) TensorDesc {
	padded := TensorDesc{DType: d.DType, Rows: d.Cols, Cols: 128 * (d.Rows/128 + groups), Block: d.Block}
	if d.Block == BlockRow {
		padded.ScalesGroups = groups
	}
	return padded
}

func (d TensorDesc) elements() int { return max(d.Matrices, 1) * d.Rows * d.Cols }

// LayOut returns d with the strides that kernels read fastest, and the bytes to allocate for the
// elements and for the scales, each at a multiple of 256. Strides and addresses must be zero in d.
func (d TensorDesc) LayOut() (laidOut TensorDesc, bytes, scalesBytes int, err error) {
	c := begin("TensorDesc.LayOut")
	defer c.end()
	c.setTensorDesc(d)
	if c.err != nil {
		return TensorDesc{}, 0, 0, c.err
	}
	var size, scalesSize C.uint64_t
	if err := c.check(C.fp8rt_tensor_lay_out(&c.tensorDesc, &size, &scalesSize, &c.failure)); err != nil {
		return TensorDesc{}, 0, 0, err
	}
	return goTensorDesc(&c.tensorDesc), int(size), int(scalesSize), nil
}

func (c *call) setTensorDesc(d TensorDesc) {
	c.tensorDesc = C.fp8rt_tensor_desc{
		struct_size:          C.sizeof_fp8rt_tensor_desc,
		dtype:                C.fp8rt_dtype(d.DType),
		rows:                 C.int64_t(d.Rows),
		cols:                 C.int64_t(d.Cols),
		layout:               C.fp8rt_layout(d.Layout),
		alignment:            c.int32("Alignment", d.Alignment),
		row_stride:           C.int64_t(d.RowStride),
		col_stride:           C.int64_t(d.ColStride),
		address:              C.uint64_t(d.Address),
		block:                C.fp8rt_block(d.Block),
		scales_layout:        C.fp8rt_layout(d.ScalesLayout),
		scales_row_stride:    C.int64_t(d.ScalesRowStride),
		scales_col_stride:    C.int64_t(d.ScalesColStride),
		scales_address:       C.uint64_t(d.ScalesAddress),
		matrices:             C.int64_t(d.Matrices),
		matrix_stride:        C.int64_t(d.MatrixStride),
		scales_matrix_stride: C.int64_t(d.ScalesMatrixStride),
		scales_groups:        C.int64_t(d.ScalesGroups),
	}
}

func goTensorDesc(d *C.fp8rt_tensor_desc) TensorDesc {
	return TensorDesc{
		DType:              DType(d.dtype),
		Rows:               int(d.rows),
		Cols:               int(d.cols),
		Layout:             Layout(d.layout),
		Alignment:          int(d.alignment),
		RowStride:          int(d.row_stride),
		ColStride:          int(d.col_stride),
		Address:            uintptr(d.address),
		Block:              Block(d.block),
		ScalesLayout:       Layout(d.scales_layout),
		ScalesRowStride:    int(d.scales_row_stride),
		ScalesColStride:    int(d.scales_col_stride),
		ScalesAddress:      uintptr(d.scales_address),
		Matrices:           int(d.matrices),
		MatrixStride:       int(d.matrix_stride),
		ScalesMatrixStride: int(d.scales_matrix_stride),
		ScalesGroups:       int(d.scales_groups),
	}
}
