use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr;

use crate::call::{Call, Destination};
use crate::ffi::{self, Handle, check};
use crate::{Context, DType, Queue, Result, Space, Tensor, sys};

/// A [`Queue`] that checks calls and answers questions about them, without running them.
///
/// It touches no memory, so operands may be placeholders or belong to any stream.
#[derive(Debug)]
pub struct Plan {
    pub(crate) handle: Handle<sys::fp8rt_plan>,
    _context: Context,
    /// The header lets no two threads use one plan.
    _not_sync: PhantomData<Cell<()>>,
}

impl Plan {
    /// Makes an empty plan.
    pub fn new(context: &Context) -> Result<Self> {
        // SAFETY: the context is live.
        let handle = unsafe {
            Handle::new(sys::fp8rt_plan_destroy, |plan, error| {
                sys::fp8rt_plan_create(context.get(), plan, error)
            })
        }?;
        Ok(Self { handle, _context: context.clone(), _not_sync: PhantomData })
    }

    /// Adds an upload, which takes a kernel and workspace unless the tensor is dense.
    pub fn upload(&mut self, tensor: &Tensor) -> Result<()> {
        let (run, bytes) = (self.begin().run, dense_bytes(tensor));
        // SAFETY: a planned transfer touches neither the tensor nor the host.
        check(|error| unsafe {
            sys::fp8rt_tensor_upload(tensor.handle.get(), ptr::null(), bytes, &run, error)
        })
    }

    /// Adds a download, which takes a kernel and workspace unless the tensor is dense.
    pub fn download(&mut self, tensor: &Tensor) -> Result<()> {
        let (run, bytes) = (self.begin().run, dense_bytes(tensor));
        // SAFETY: a planned transfer touches neither the tensor nor the host.
        check(|error| unsafe {
            sys::fp8rt_tensor_download(tensor.handle.get(), ptr::null_mut(), bytes, &run, error)
        })
    }

    /// Compiles and loads what the calls need, for their own number of rows and every smaller one.
    pub fn prepare(&self) -> Result<()> {
        // SAFETY: the handle is live.
        check(|error| unsafe { sys::fp8rt_plan_prepare(self.handle.get(), error) })
    }

    /// A [workspace](crate::Stream::set_workspace) that serves each call, whatever is tuned later.
    pub fn workspace_bytes(&self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: the handle is live.
        check(|error| unsafe { sys::fp8rt_plan_workspace(self.handle.get(), &mut bytes, error) })?;
        Ok(bytes as usize)
    }

    /// The kernels, configurations and copies that the calls would use, one to a line.
    pub fn explain(&self) -> Result<String> {
        // SAFETY: the handle is live.
        ffi::text(|buffer, capacity, size, error| unsafe {
            sys::fp8rt_plan_explain(self.handle.get(), buffer, capacity, size, error)
        })
    }

    /// The configurations that its matmuls and quantize calls can pin. The CPU has none.
    pub fn configs(&self, space: Space) -> Result<Vec<String>> {
        // SAFETY: the handle is live.
        ffi::lines(|buffer, capacity, size, error| unsafe {
            sys::fp8rt_plan_configs(self.handle.get(), space as i32, buffer, capacity, size, error)
        })
    }
}

impl Destination for Plan {
    fn begin(&mut self) -> Call<'_> {
        Call::planned(self.handle.get())
    }
}

impl Queue for Plan {}

fn dense_bytes(tensor: &Tensor) -> u64 {
    let element = match tensor.dtype() {
        DType::I64 => 8,
        DType::F32 | DType::I32 => 4,
        DType::F16 | DType::Bf16 => 2,
        DType::U8 | DType::E8M0Fnu => 1,
        DType::E4M3Fn | DType::E5M2 | DType::E4M3Fnuz | DType::E5M2Fnuz => 1,
    };
    (tensor.elements() * element) as u64
}
