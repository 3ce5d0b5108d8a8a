use crate::ffi::{self, check};
use crate::{DType, Error, Result, sys};

c_enum! {
    /// The rectangle that one scale covers. Blocks at the edges may be partial.
    #[derive(Default)]
    Block {
        /// The whole tensor.
        #[default]
        Tensor = FP8RT_BLOCK_TENSOR,
        /// One row.
        Row = FP8RT_BLOCK_ROW,
        /// One column.
        Column = FP8RT_BLOCK_COLUMN,
        /// 128 elements of a row.
        Tile1x128 = FP8RT_BLOCK_1X128,
        /// 128 elements of a column.
        Tile128x1 = FP8RT_BLOCK_128X1,
        /// 128 rows by 128 columns.
        Tile128x128 = FP8RT_BLOCK_128X128,
        /// 32 elements of a row, under an e8m0 scale: MXFP8.
        Tile1x32 = FP8RT_BLOCK_1X32,
        /// The same down a column.
        Tile32x1 = FP8RT_BLOCK_32X1,
    }
}

/// How elements and scales lie in memory. A named order is dense in borrowed memory, and may have
/// a padded pitch in the library's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// Each row is contiguous.
    #[default]
    RowMajor,
    /// Each column is contiguous.
    ColumnMajor,
    /// Steps, in elements, to the next row and to the next column. A step of 0 is refused where it
    /// would repeat an element. Not for allocating.
    Strided {
        /// Of the elements.
        strides: [isize; 2],
        /// Of an FP8 tensor's scales, and otherwise zeros.
        scales_strides: [isize; 2],
    },
    /// As `Strided`, but a step of 0 repeats elements. For inputs.
    Broadcast {
        /// Of the elements.
        strides: [isize; 2],
        /// Of an FP8 tensor's scales, and otherwise zeros.
        scales_strides: [isize; 2],
    },
}

impl Layout {
    pub(crate) fn has_strides(self) -> bool {
        matches!(self, Self::Strided { .. } | Self::Broadcast { .. })
    }
}

/// All about a [`Tensor`](crate::Tensor) but its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TensorDesc {
    /// The type of the elements.
    pub dtype: DType,
    /// Rows and columns, of each matrix if it is a stack.
    pub shape: [usize; 2],
    /// What one scale of an FP8 tensor covers.
    pub block: Block,
    /// How it lies in memory.
    pub layout: Layout,
    /// The power of two that a placeholder's address will be a multiple of. 0 means 256.
    pub alignment: usize,
    /// More than 1 makes a stack, each of whose matrices has its own blocks and scales.
    pub matrices: usize,
    /// The step to a stack's next matrix. It counts only if the layout has strides.
    pub matrix_stride: isize,
    /// The same for the scales.
    pub scales_matrix_stride: isize,
    /// Set by [`padded_transpose`](Self::padded_transpose).
    pub scales_groups: usize,
}

/// What to allocate for a tensor, each part at a multiple of 256.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// The description, with its strides.
    pub desc: TensorDesc,
    /// For the elements.
    pub bytes: usize,
    /// For the scales.
    pub scales_bytes: usize,
}

impl TensorDesc {
    /// A row-major matrix, with one scale if it is FP8.
    pub fn new(dtype: DType, shape: [usize; 2]) -> Self {
        Self {
            dtype,
            shape,
            block: Block::Tensor,
            layout: Layout::RowMajor,
            alignment: 0,
            matrices: 1,
            matrix_stride: 0,
            scales_matrix_stride: 0,
            scales_groups: 0,
        }
    }

    setters! {
        /// Sets what one scale covers.
        block: Block,
        /// Sets the order or the strides.
        layout: Layout,
        /// Sets a placeholder's alignment.
        alignment: usize,
        /// Makes it a stack of so many matrices.
        matrices: usize,
        /// Sets the step to the next matrix, for a layout with strides.
        matrix_stride: isize,
        /// Sets the same for the scales.
        scales_matrix_stride: isize,
    }

    /// Describes [`out_transposed`](crate::QuantizeOptions::out_transposed), if this describes
    /// `out` and the rows are in so many groups.
    #[must_use]
    pub fn padded_transpose(self, groups: usize) -> Self {
        let [rows, cols] = self.shape;
        let padded = (rows / 128).saturating_add(groups).saturating_mul(128);
        let scales_groups = if self.block == Block::Row { groups } else { 0 };
        Self { scales_groups, ..Self::new(self.dtype, [cols, padded]).block(self.block) }
    }

    /// Chooses the strides that kernels read fastest, for memory from another allocator.
    pub fn lay_out(self) -> Result<Footprint> {
        let (mut raw, mut bytes, mut scales_bytes) = (self.to_allocate()?, 0, 0);
        // SAFETY: it writes only these locals.
        check(|error| unsafe {
            sys::fp8rt_tensor_lay_out(&mut raw, &mut bytes, &mut scales_bytes, error)
        })?;
        let desc = Self::from_raw(&raw)?;
        Ok(Footprint { desc, bytes: bytes as usize, scales_bytes: scales_bytes as usize })
    }

    pub(crate) fn to_allocate(self) -> Result<sys::fp8rt_tensor_desc> {
        if self.layout.has_strides() {
            return Err(Error::invalid(
                "layout has strides, but fp8rt chooses the strides of new memory; \
                 name an order, as in desc.layout(Layout::RowMajor)",
            ));
        }
        self.to_raw()
    }

    /// With a named order, the layout of the scales is left to the library.
    pub(crate) fn to_raw(self) -> Result<sys::fp8rt_tensor_desc> {
        // The library would take 0 for 1, and so use memory that the caller never promised.
        if self.matrices == 0 {
            return Err(Error::invalid("matrices is 0, but a stack has at least one"));
        }
        let if_strided = |stride| if self.layout.has_strides() { stride as i64 } else { 0 };
        let (layout, strides, scales_strides) = match self.layout {
            Layout::RowMajor => (sys::FP8RT_LAYOUT_ROW_MAJOR, [0; 2], [0; 2]),
            Layout::ColumnMajor => (sys::FP8RT_LAYOUT_COLUMN_MAJOR, [0; 2], [0; 2]),
            Layout::Strided { strides, scales_strides } => {
                (sys::FP8RT_LAYOUT_STRIDED, strides, scales_strides)
            }
            Layout::Broadcast { strides, scales_strides } => {
                (sys::FP8RT_LAYOUT_BROADCAST, strides, scales_strides)
            }
        };
        let scales_repeat = layout == sys::FP8RT_LAYOUT_BROADCAST && self.dtype.is_fp8();
        Ok(c_struct!(fp8rt_tensor_desc {
            dtype: self.dtype as i32,
            rows: ffi::signed("rows", self.shape[0])?,
            cols: ffi::signed("cols", self.shape[1])?,
            layout,
            alignment: ffi::signed("alignment", self.alignment)?,
            row_stride: strides[0] as i64,
            col_stride: strides[1] as i64,
            block: self.block as i32,
            scales_layout: if scales_repeat { layout } else { sys::FP8RT_LAYOUT_STRIDED },
            scales_row_stride: scales_strides[0] as i64,
            scales_col_stride: scales_strides[1] as i64,
            matrices: ffi::signed("matrices", self.matrices)?,
            matrix_stride: if_strided(self.matrix_stride),
            scales_matrix_stride: if_strided(self.scales_matrix_stride),
            scales_groups: ffi::signed("scales_groups", self.scales_groups)?,
        }))
    }

    pub(crate) fn from_raw(raw: &sys::fp8rt_tensor_desc) -> Result<Self> {
        let strides = [raw.row_stride as isize, raw.col_stride as isize];
        let scales_strides = [raw.scales_row_stride as isize, raw.scales_col_stride as isize];
        Ok(Self {
            dtype: raw.dtype.try_into()?,
            shape: [raw.rows as usize, raw.cols as usize],
            block: raw.block.try_into()?,
            layout: if [raw.layout, raw.scales_layout].contains(&sys::FP8RT_LAYOUT_BROADCAST) {
                Layout::Broadcast { strides, scales_strides }
            } else {
                Layout::Strided { strides, scales_strides }
            },
            alignment: raw.alignment as usize,
            matrices: raw.matrices.max(1) as usize,
            matrix_stride: raw.matrix_stride as isize,
            scales_matrix_stride: raw.scales_matrix_stride as isize,
            scales_groups: raw.scales_groups as usize,
        })
    }
}
