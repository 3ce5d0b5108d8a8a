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

/// All about a [`Tensor`](crate::Tensor) but its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TensorDesc {
    /// The type of the elements.
    pub dtype: DType,
    /// Rows and columns.
    pub shape: [usize; 2],
    /// What one scale of an FP8 tensor covers.
    pub block: Block,
    /// How it lies in memory.
    pub layout: Layout,
    /// The power of two that a placeholder's address will be a multiple of. 0 means 256.
    pub alignment: usize,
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
        Self { dtype, shape, block: Block::Tensor, layout: Layout::RowMajor, alignment: 0 }
    }

    setters! {
        /// Sets what one scale covers.
        block: Block,
        /// Sets the order or the strides.
        layout: Layout,
        /// Sets a placeholder's alignment.
        alignment: usize,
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
        if let Layout::Strided { .. } | Layout::Broadcast { .. } = self.layout {
            return Err(Error::invalid(
                "layout has strides, but fp8rt chooses the strides of new memory; \
                 name an order, as in desc.layout(Layout::RowMajor)",
            ));
        }
        self.to_raw()
    }

    /// With a named order, the layout of the scales is left to the library.
    pub(crate) fn to_raw(self) -> Result<sys::fp8rt_tensor_desc> {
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
        })
    }
}
