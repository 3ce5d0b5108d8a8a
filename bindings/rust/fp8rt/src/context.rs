use std::fmt;
use std::sync::Arc;

use crate::context_builder::Logger;
use crate::ffi::{self, Handle, Text, check};
use crate::{ContextBuilder, DType, Error, Result, Space, sys};

/// The linked library's version: major, minor and patch.
pub fn version() -> (u32, u32, u32) {
    // SAFETY: it takes nothing.
    let number = unsafe { sys::fp8rt_version() }.unsigned_abs();
    (number / 10000, number / 100 % 100, number % 100)
}

/// One device with its kernels. Clones are the same context, and all that it makes keeps it alive.
#[derive(Clone)]
pub struct Context(Arc<Inner>);

struct Inner {
    handle: Handle<sys::fp8rt_context>,
    // Dropped last. Each child also holds a `Context` after its own handle, so the library has let
    // go of the logger by then.
    _logger: Option<Arc<Logger>>,
}

/// What a context runs on, and has done so far.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ContextInfo {
    /// `cpu`, `cuda:0`, `hip:0` or `offline`.
    pub device: String,
    /// `sm_90`, `gfx942`, or the CPU's instruction set.
    pub architecture: String,
    /// The model, as its maker names it.
    pub name: String,
    /// SMs or threads in use.
    pub processors: usize,
    /// The size of the device's memory.
    pub memory_bytes: u64,
    /// Kernels that this context has compiled.
    pub kernels_compiled: u64,
    /// Kernels that this context has read from disk.
    pub kernels_from_cache: u64,
}

/// The two FP8 formats that a device multiplies best. All four work on every device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Formats {
    /// The one with more precision.
    pub e4m3: DType,
    /// The one with more range.
    pub e5m2: DType,
    /// Whether matmuls with tensor or row scales use FP8 instructions.
    pub in_hardware: bool,
}

impl Context {
    /// Opens `$FP8RT_DEVICE`, else the first GPU, else the CPU. An unusable GPU is an error.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts from the default options.
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }

    /// Describes the device, and counts the kernels so far.
    pub fn info(&self) -> Result<ContextInfo> {
        let mut info = c_struct!(fp8rt_context_info {});
        // SAFETY: the handle is live, and the library ends each text with a zero.
        unsafe {
            check(|error| sys::fp8rt_context_describe(self.get(), &mut info, error))?;
            Ok(ContextInfo {
                device: ffi::string(info.device.as_ptr()),
                architecture: ffi::string(info.architecture.as_ptr()),
                name: ffi::string(info.name.as_ptr()),
                processors: info.processors as usize,
                memory_bytes: info.memory_bytes,
                kernels_compiled: info.kernels_compiled,
                kernels_from_cache: info.kernels_from_cache,
            })
        }
    }

    /// The formats that this device multiplies best.
    pub fn native_formats(&self) -> Result<Formats> {
        let mut raw = c_struct!(fp8rt_formats {});
        // SAFETY: the handle is live.
        check(|error| unsafe { sys::fp8rt_context_native_formats(self.get(), &mut raw, error) })?;
        let (e4m3, e5m2) = (raw.e4m3.try_into()?, raw.e5m2.try_into()?);
        Ok(Formats { e4m3, e5m2, in_hardware: raw.in_hardware != 0 })
    }

    /// Every kernel that the heuristics, or the tuner, can choose here. The CPU has none.
    pub fn kernels(&self, space: Space) -> Result<Vec<String>> {
        // SAFETY: the handle is live.
        ffi::lines(|buffer, capacity, size, error| unsafe {
            sys::fp8rt_kernels_list(self.get(), space as i32, buffer, capacity, size, error)
        })
    }

    /// Compiles some of [`kernels`](Self::kernels) into the cache, in parallel.
    pub fn compile(&self, kernels: impl IntoIterator<Item: AsRef<str>>) -> Result<()> {
        let lines: String =
            kernels.into_iter().map(|line| [line.as_ref(), "\n"].concat()).collect();
        let lines = Text::new("kernels", Some(lines))?;
        // SAFETY: the handle and the text are live.
        check(|error| unsafe { sys::fp8rt_kernels_compile(self.get(), lines.get(), error) })
    }

    pub(crate) fn from_parts(handle: Handle<sys::fp8rt_context>, log: Option<Arc<Logger>>) -> Self {
        Self(Arc::new(Inner { handle, _logger: log }))
    }

    pub(crate) fn get(&self) -> *mut sys::fp8rt_context {
        self.0.handle.get()
    }

    /// The library takes a stream as a bare integer, and would hand a stranger's to its driver.
    pub(crate) fn check_same(&self, name: &str, other: &Self) -> Result<()> {
        if self == other {
            return Ok(());
        }
        Err(Error::invalid(format!("{name} belongs to another context than the stream")))
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Context {}

impl fmt::Debug for Context {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Context").field(&self.0.handle).finish()
    }
}
