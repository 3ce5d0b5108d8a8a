//! Filling tensors from the host, and reading them back.

use crate::call::Destination;
use crate::dtype::Plain;
use crate::ffi::check;
use crate::ownership::Access;
use crate::{DType, Element, Error, ErrorKind, Integer, Result, Stream, Tensor, TensorDesc, sys};

impl Tensor {
    /// Allocates a tensor on `stream`, with zeros for its elements and its scales. Waits.
    pub fn zeros(stream: &mut Stream, desc: TensorDesc) -> Result<Self> {
        let footprint = desc.lay_out()?;
        // SAFETY: the library allocates by the same footprint, all of which is filled here.
        unsafe {
            let tensor = Self::uninitialized(stream, desc)?;
            clear(stream, tensor.address(), footprint.bytes)?;
            clear(stream, tensor.scales_address(), footprint.scales_bytes)?;
            Ok(tensor)
        }
    }

    /// Allocates a tensor on `stream`, with a copy of row-major `values`. Waits.
    pub fn from_slice<T: Element>(
        stream: &mut Stream,
        shape: [usize; 2],
        values: &[T],
    ) -> Result<Self> {
        Self::filled(stream, 1, shape, values)
    }

    /// As [`from_slice`](Self::from_slice), for a stack of `[matrices, rows, cols]`.
    pub fn from_stack<T: Element>(
        stream: &mut Stream,
        [matrices, rows, cols]: [usize; 3],
        values: &[T],
    ) -> Result<Self> {
        Self::filled(stream, matrices, [rows, cols], values)
    }

    /// As [`from_slice`](Self::from_slice), for offsets or ids.
    pub fn from_integers<T: Integer>(
        stream: &mut Stream,
        shape: [usize; 2],
        values: &[T],
    ) -> Result<Self> {
        Self::filled(stream, 1, shape, values)
    }

    fn filled<T: Plain>(
        stream: &mut Stream,
        matrices: usize,
        shape: [usize; 2],
        values: &[T],
    ) -> Result<Self> {
        let desc = TensorDesc::new(T::HOST_DTYPE, shape).matrices(matrices);
        check_slice::<T>("the slice", desc, values.len())?;
        // SAFETY: the upload fills it or fails, and no `Plain` type has scales.
        let mut tensor = unsafe { Self::uninitialized(stream, desc) }?;
        stream.write(&mut tensor, values)?;
        Ok(tensor)
    }

    /// Allocates an FP8 tensor on `stream`, with a copy of row-major `codes` and `scales`. Waits.
    pub fn from_codes(
        stream: &mut Stream,
        desc: TensorDesc,
        codes: &[u8],
        scales: &[f32],
    ) -> Result<Self> {
        Self::with_scales(stream, desc, codes, scales)
    }

    /// As [`from_codes`](Self::from_codes), for MXFP8, whose `scales` are e8m0 bytes.
    pub fn from_mx_codes(
        stream: &mut Stream,
        desc: TensorDesc,
        codes: &[u8],
        scales: &[u8],
    ) -> Result<Self> {
        Self::with_scales(stream, desc, codes, scales)
    }

    fn with_scales<T: Element>(
        stream: &mut Stream,
        desc: TensorDesc,
        codes: &[u8],
        scales: &[T],
    ) -> Result<Self> {
        if !desc.dtype.is_fp8() {
            return Err(Error::invalid(format!("dtype is {:?}, but codes are FP8", desc.dtype)));
        }
        check_slice::<u8>("codes", desc, codes.len())?;
        // SAFETY: the two uploads fill it or fail.
        let mut tensor = unsafe { Self::uninitialized(stream, desc) }?;
        let mut scales_view = tensor.scales()?;
        check_slice::<T>("scales", scales_view.desc(), scales.len())?;
        stream.upload(&mut tensor, codes)?;
        stream.upload(&mut scales_view, scales)?;
        Ok(tensor)
    }
}

impl Stream {
    /// Copies row-major `values`, or an FP8 tensor's codes, into a tensor of any layout. Waits.
    pub fn upload<T: Element>(&mut self, tensor: &mut Tensor, values: &[T]) -> Result<()> {
        self.write(tensor, values)
    }

    /// As [`upload`](Self::upload), for offsets or ids.
    pub fn upload_integers<T: Integer>(&mut self, tensor: &mut Tensor, values: &[T]) -> Result<()> {
        self.write(tensor, values)
    }

    /// Gives the elements, or an FP8 tensor's codes, in row-major order. Waits.
    pub fn download<T: Element>(&mut self, tensor: &Tensor) -> Result<Vec<T>> {
        self.read_all(tensor)
    }

    /// As [`download`](Self::download), for offsets or ids.
    pub fn download_integers<T: Integer>(&mut self, tensor: &Tensor) -> Result<Vec<T>> {
        self.read_all(tensor)
    }

    /// As [`download`](Self::download), into a slice of exactly the tensor's size.
    pub fn download_into<T: Element>(&mut self, tensor: &Tensor, values: &mut [T]) -> Result<()> {
        self.read(tensor, values)
    }

    fn write<T: Plain>(&mut self, tensor: &mut Tensor, values: &[T]) -> Result<()> {
        check_slice::<T>("the slice", tensor.desc(), values.len())?;
        let bytes = size_of_val(values) as u64;
        let mut call = self.begin();
        let tensor = call.write("the tensor", tensor)?;
        // SAFETY: `call` admitted the tensor, and the library is done with the slice on return.
        check(|error| unsafe {
            sys::fp8rt_tensor_upload(tensor, values.as_ptr().cast(), bytes, &call.run, error)
        })
    }

    fn read_all<T: Plain>(&mut self, tensor: &Tensor) -> Result<Vec<T>> {
        let (desc, length) = (tensor.desc(), tensor.elements());
        // Before the host's memory is filled, since a placeholder can be of any size.
        self.check("the tensor", &tensor.memory, Access::Read)?;
        check_slice::<T>("the result", desc, length)?;
        let mut values = Vec::new();
        values.try_reserve_exact(length).map_err(|_| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("the host cannot hold {} values", size(desc)),
            )
        })?;
        values.resize(length, T::default());
        self.read(tensor, &mut values)?;
        Ok(values)
    }

    fn read<T: Plain>(&mut self, tensor: &Tensor, values: &mut [T]) -> Result<()> {
        check_slice::<T>("the slice", tensor.desc(), values.len())?;
        let bytes = size_of_val(values) as u64;
        let mut call = self.begin();
        let tensor = call.read("the tensor", tensor)?;
        // SAFETY: `call` admitted the tensor, any bits are a `T`, and the library is done with the
        // slice on return.
        check(|error| unsafe {
            sys::fp8rt_tensor_download(tensor, values.as_mut_ptr().cast(), bytes, &call.run, error)
        })
    }
}

/// The library checks only the size in bytes, and would take `f16` for `bf16`.
fn check_slice<T: Plain>(name: &str, desc: TensorDesc, length: usize) -> Result<()> {
    let (dtype, [rows, cols]) = (desc.dtype, desc.shape);
    let wanted = if dtype.is_fp8() || dtype == DType::E8M0Fnu { DType::U8 } else { dtype };
    let elements = rows.checked_mul(cols).and_then(|each| each.checked_mul(desc.matrices));
    if (T::HOST_DTYPE, Some(length)) != (wanted, elements) {
        return Err(Error::invalid(format!(
            "{name} holds {length} of {:?}, but must hold {} of {wanted:?}",
            T::HOST_DTYPE,
            size(desc)
        )));
    }
    Ok(())
}

fn size(desc: TensorDesc) -> String {
    match (desc.matrices, desc.shape) {
        (1, [rows, cols]) => format!("{rows}x{cols}"),
        (matrices, [rows, cols]) => format!("{matrices}x{rows}x{cols}"),
    }
}

/// Uploads zeros as plain bytes, which takes no kernel and covers the padding too.
///
/// # Safety
/// The bytes are memory of `stream`'s device that nothing else uses.
unsafe fn clear(stream: &mut Stream, address: u64, bytes: usize) -> Result<()> {
    const PIECE: usize = 16 << 20;
    let zeros = vec![0u8; bytes.min(PIECE)];
    for offset in (0..bytes).step_by(PIECE) {
        let length = (bytes - offset).min(PIECE);
        let desc = TensorDesc::new(DType::U8, [1, length]);
        // SAFETY: the caller's promise. The piece is only written, and the upload waits.
        let mut piece = unsafe { Tensor::from_raw(stream, desc, address + offset as u64, 0) }?;
        stream.upload(&mut piece, &zeros[..length])?;
    }
    Ok(())
}
