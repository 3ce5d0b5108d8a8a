use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use crate::ffi::{self, Handle, check};
use crate::ownership::{Owner, Ownership};
use crate::sys::{self, fp8rt_error, fp8rt_status, fp8rt_tensor};
use crate::{Context, DType, Error, Result, Stream, TensorDesc};

/// A matrix or a stack of them on a device, with scales if it is FP8.
///
/// A view is another `Tensor` over the same memory, which lasts until the last of them is dropped.
/// Freeing a GPU's memory waits for the device, so make tensors outside of loops.
#[derive(Debug)]
pub struct Tensor {
    pub(crate) handle: Handle<fp8rt_tensor>,
    pub(crate) memory: Arc<Ownership>,
    desc: TensorDesc,
    address: u64,
    scales_address: u64,
}

impl Tensor {
    /// A tensor with no memory, for a [`Plan`](crate::Plan). A named order is padded as in
    /// [`zeros`](Self::zeros).
    pub fn placeholder(context: &Context, desc: TensorDesc) -> Result<Self> {
        let strided = if desc.layout.has_strides() { desc } else { desc.lay_out()?.desc };
        Self::wrap(
            Ownership::new(context, Owner::NOBODY),
            &strided.alignment(desc.alignment).to_raw()?,
        )
    }

    /// Borrows memory from another library, and makes no driver call. `scales_address` is 0 unless
    /// the tensor is FP8.
    ///
    /// # Safety
    /// - The addresses lead to initialized memory of `stream`'s device, laid out as `desc` says.
    /// - It outlives all the work that uses this tensor or its views, launches of graphs included.
    /// - The caller orders that work with every other use of the memory, of which the crate knows
    ///   nothing. That includes other tensors over the same addresses.
    pub unsafe fn from_raw(
        stream: &Stream,
        desc: TensorDesc,
        address: u64,
        scales_address: u64,
    ) -> Result<Self> {
        let mut raw = sys::fp8rt_tensor_desc { address, scales_address, ..desc.to_raw()? };
        if desc.dtype.is_fp8() {
            raw.scales_layout = raw.layout;
        }
        Self::wrap(Ownership::new(stream.context(), stream.id), &raw)
    }

    /// Points a tensor made by [`from_raw`](Self::from_raw) at other memory. Views, graphs and
    /// queued work keep the addresses that they had.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw).
    pub unsafe fn set_address(&mut self, address: u64, scales_address: u64) -> Result<()> {
        // SAFETY: `&mut` excludes every other use of the handle.
        check(|error| unsafe {
            sys::fp8rt_tensor_set_address(self.handle.get(), address, scales_address, error)
        })?;
        (self.address, self.scales_address) = (address, scales_address);
        Ok(())
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.desc.dtype
    }

    /// Rows and columns, of each matrix if it is a [stack](TensorDesc::matrices()).
    pub fn shape(&self) -> [usize; 2] {
        self.desc.shape
    }

    /// The whole description, whose layout has [strides](crate::Layout::Strided). To allocate a
    /// tensor like this one, give it an order with [`TensorDesc::layout()`].
    pub fn desc(&self) -> TensorDesc {
        self.desc
    }

    /// The device address of the first element, or 0 for a placeholder.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The device address of the first scale, or 0 if there is none.
    pub fn scales_address(&self) -> u64 {
        self.scales_address
    }

    /// Whether the memory has been [shared](Stream::share).
    pub fn is_shared(&self) -> bool {
        self.memory.is_shared()
    }

    /// A view of the transpose, block and scales included.
    pub fn transposed(&self) -> Result<Self> {
        // SAFETY: the handle is live, and the view gets the same owner.
        unsafe {
            Self::new(Arc::clone(&self.memory), |view, error| {
                sys::fp8rt_tensor_view_transposed(self.handle.get(), view, error)
            })
        }
    }

    /// A view of some rows. Where blocks are 128 high, it starts on a block's edge.
    ///
    /// A view that shares a scale with other rows is refused as an output, which would change them.
    pub fn rows(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (first, count) = first_and_count("rows", range, self.shape()[0])?;
        // SAFETY: the handle is live, and the view gets the same owner.
        unsafe {
            Self::new(Arc::clone(&self.memory), |view, error| {
                sys::fp8rt_tensor_view_rows(self.handle.get(), first, count, view, error)
            })
        }
    }

    /// A view of some of a stack's matrices. A stack of one is just a matrix.
    pub fn matrices(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (first, count) = first_and_count("matrices", range, self.desc.matrices)?;
        // SAFETY: the handle is live, and the view gets the same owner.
        unsafe {
            Self::new(Arc::clone(&self.memory), |view, error| {
                sys::fp8rt_tensor_view_matrices(self.handle.get(), first, count, view, error)
            })
        }
    }

    /// A view of an FP8 tensor's scales, `[blocks down, blocks across]`: `f32`, or e8m0 for MXFP8.
    pub fn scales(&self) -> Result<Self> {
        // SAFETY: the handle is live, and the view gets the same owner.
        unsafe {
            Self::new(Arc::clone(&self.memory), |view, error| {
                sys::fp8rt_tensor_view_scales(self.handle.get(), view, error)
            })
        }
    }

    pub(crate) fn elements(&self) -> usize {
        self.desc.shape[0] * self.desc.shape[1] * self.desc.matrices
    }

    /// # Safety
    /// Every element and scale is written before safe code can read it.
    pub(crate) unsafe fn uninitialized(stream: &Stream, desc: TensorDesc) -> Result<Self> {
        let (context, raw) = (stream.context(), desc.to_allocate()?);
        // SAFETY: the context is live, and the memory is new.
        unsafe {
            Self::new(Ownership::new(context, stream.id), |tensor, error| {
                sys::fp8rt_tensor_create(context.get(), &raw, tensor, error)
            })
        }
    }

    /// # Safety
    /// If `create` succeeds, it has stored a new handle to the memory that `memory` guards.
    pub(crate) unsafe fn new(
        memory: Arc<Ownership>,
        create: impl FnOnce(*mut *mut fp8rt_tensor, *mut fp8rt_error) -> fp8rt_status,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let handle = unsafe { Handle::new(sys::fp8rt_tensor_destroy, create) }?;
        let mut raw = c_struct!(fp8rt_tensor_desc {});
        // SAFETY: the handle is live.
        check(|error| unsafe { sys::fp8rt_tensor_describe(handle.get(), &mut raw, error) })?;
        let desc = TensorDesc::from_raw(&raw)?;
        Ok(Self { handle, memory, desc, address: raw.address, scales_address: raw.scales_address })
    }

    fn wrap(memory: Arc<Ownership>, raw: &sys::fp8rt_tensor_desc) -> Result<Self> {
        let context = memory.context.get();
        // SAFETY: `memory` keeps the context live, and only `from_raw` comes here with addresses.
        unsafe {
            Self::new(memory, |tensor, error| sys::fp8rt_tensor_wrap(context, raw, tensor, error))
        }
    }
}

fn first_and_count(what: &str, range: impl RangeBounds<usize>, all: usize) -> Result<(i64, i64)> {
    let first = match range.start_bound() {
        Bound::Included(&first) => first,
        Bound::Excluded(before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => all,
    };
    let backwards = || Error::invalid(format!("the {what} {first}..{end} end before they start"));
    let count = ffi::signed("count", end.checked_sub(first).ok_or_else(backwards)?)?;
    Ok((ffi::signed("first", first)?, count))
}
