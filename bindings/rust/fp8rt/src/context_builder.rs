use std::ffi::{OsString, c_char, c_void};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, mem, ptr};

use crate::ffi::{self, Handle, Text};
use crate::{Context, Result, callback, sys};

c_enum! {
    /// How much detail a message holds.
    #[derive(PartialOrd, Ord)]
    LogLevel {
        /// Something is slower than it should be, such as an unwritable cache.
        Warning = FP8RT_LOG_WARNING,
        /// Each compile and each library found.
        Info = FP8RT_LOG_INFO,
        /// The compiler's resource report for each kernel.
        Debug = FP8RT_LOG_DEBUG,
    }
}

/// The options of a [`Context`].
#[derive(Clone, Debug, Default)]
pub struct ContextBuilder {
    device: Option<String>,
    offline: Option<String>,
    cache_dir: Option<PathBuf>,
    compiler_path: Option<OsString>,
    cache_limit_bytes: u64,
    bake_cache: bool,
    cpu_threads: usize,
    max_multiprocessors: usize,
    ignore_tuning: bool,
    check_addresses: bool,
    batch_invariant: bool,
    exclusive_device: bool,
    logger: Option<Arc<Logger>>,
}

impl ContextBuilder {
    /// `cpu`, `cuda`, `cuda:N`, `hip` or `hip:N`.
    #[must_use]
    pub fn device(self, device: impl Into<String>) -> Self {
        Self { device: Some(device.into()), ..self }
    }

    /// An architecture such as `sm_90`, in place of a device. The context can only plan and
    /// compile.
    #[must_use]
    pub fn offline(self, architecture: impl Into<String>) -> Self {
        Self { offline: Some(architecture.into()), ..self }
    }

    /// Default: `$FP8RT_CACHE_DIR`, else `$XDG_CACHE_HOME/fp8rt`, else `~/.cache/fp8rt`.
    #[must_use]
    pub fn cache_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache_dir: Some(folder.into()), ..self }
    }

    /// NVRTC's or hiprtc's library, or folders to search for it, separated by `:`.
    #[must_use]
    pub fn compiler_path(self, path: impl Into<OsString>) -> Self {
        Self { compiler_path: Some(path.into()), ..self }
    }

    setters! {
        /// The oldest kernels leave the cache when it passes this size. Default: 1 GiB.
        cache_limit_bytes: u64,
        /// Makes what this context caches readable by other users, and never trims it.
        bake_cache: bool,
        /// The most threads that the CPU device uses. Default: every core.
        cpu_threads: usize,
        /// The most SMs that Hopper's matmul occupies, to leave room for other work.
        max_multiprocessors: usize,
        /// Ignores stored tuning results, so that every run makes the same choices.
        ignore_tuning: bool,
        /// Asks the driver, on every call, whether each raw address is this device's.
        check_addresses: bool,
        /// With row or 1x128 scales, gives a row's result the same bits in any batch.
        batch_invariant: bool,
        /// Says that nothing else runs on the GPU, so a cooperative launch may take all of it.
        exclusive_device: bool,
    }

    /// Sends the messages up to `level` to `log`, from any thread.
    ///
    /// A panic in `log` loses that message. Calls of fp8rt from inside it fail.
    #[must_use]
    pub fn log(
        self,
        level: LogLevel,
        log: impl Fn(LogLevel, &str) + Send + Sync + 'static,
    ) -> Self {
        Self { logger: Some(Arc::new(Logger { level, write: Box::new(log) })), ..self }
    }

    /// Opens the device.
    pub fn build(&self) -> Result<Context> {
        // SAFETY: the options are live during the call, and the context keeps their logger.
        let handle = self.with_raw(|options| unsafe {
            Handle::new(sys::fp8rt_context_destroy, |context, error| {
                sys::fp8rt_context_create(options, context, error)
            })
        })?;
        Ok(Context::from_parts(handle, self.logger.clone()))
    }

    /// Text for people: the devices, the libraries found or tried, and the cache.
    pub fn describe_system(&self) -> Result<String> {
        self.with_raw(|options| {
            // SAFETY: the options are live during the call, and nothing keeps them.
            ffi::text(|buffer, capacity, size, error| unsafe {
                sys::fp8rt_system_describe(options, buffer, capacity, size, error)
            })
        })
    }

    fn with_raw<T>(
        &self,
        call: impl FnOnce(&sys::fp8rt_context_options) -> Result<T>,
    ) -> Result<T> {
        let device = Text::new("device", self.device.as_ref())?;
        let offline = Text::new("offline", self.offline.as_ref())?;
        let cache_dir = Text::new("cache_dir", self.cache_dir.as_ref())?;
        let compiler_path = Text::new("compiler_path", self.compiler_path.as_ref())?;
        let logger = self.logger.as_ref();
        call(&c_struct!(fp8rt_context_options {
            log_level: logger.map_or(0, |logger| logger.level as i32),
            log: logger.and(Some(forward_message)),
            log_user: logger.map_or(ptr::null(), Arc::as_ptr).cast_mut().cast(),
            device: device.get(),
            offline_architecture: offline.get(),
            cache_dir: cache_dir.get(),
            compiler_path: compiler_path.get(),
            cache_limit_bytes: self.cache_limit_bytes,
            bake_cache: self.bake_cache.into(),
            cpu_threads: ffi::signed("cpu_threads", self.cpu_threads)?,
            max_multiprocessors: ffi::signed("max_multiprocessors", self.max_multiprocessors)?,
            ignore_tuning: self.ignore_tuning.into(),
            check_addresses: self.check_addresses.into(),
            batch_invariant: self.batch_invariant.into(),
            exclusive_device: self.exclusive_device.into(),
        }))
    }
}

type WriteMessage = dyn Fn(LogLevel, &str) + Send + Sync;

pub(crate) struct Logger {
    level: LogLevel,
    write: Box<WriteMessage>,
}

// Its panics never reach the caller, so holding one need not cost every handle these traits.
impl UnwindSafe for Logger {}
impl RefUnwindSafe for Logger {}

impl fmt::Debug for Logger {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Logger").field("level", &self.level).finish_non_exhaustive()
    }
}

unsafe extern "C" fn forward_message(user: *mut c_void, level: i32, message: *const c_char) {
    // SAFETY: `user` is the logger that the builder or the context holds, and `message` a string.
    let (logger, message) = unsafe { (&*user.cast::<Logger>(), ffi::string(message)) };
    let level = level.try_into().unwrap_or(LogLevel::Debug);
    // This may be a thread of the library's, with no caller to hand a panic to. The hook has shown
    // it.
    if let Err(panic) = callback::run(|| (logger.write)(level, &message)) {
        // Its payload's destructor is the user's code too, and may call fp8rt or panic again.
        mem::forget(callback::run(|| drop(panic)));
    }
}

#[cfg(test)]
mod tests {
    use std::panic::resume_unwind;
    use std::sync::mpsc::{Sender, channel};

    use super::*;

    #[test]
    fn what_a_logger_panics_with_neither_enters_nor_unwinds_into_the_library() {
        struct Payload(Sender<bool>);
        impl Drop for Payload {
            fn drop(&mut self) {
                self.0.send(Context::builder().device("cpu").build().is_err()).unwrap();
                resume_unwind(Box::new(()));
            }
        }
        let (sender, was_refused) = channel();
        let write = Box::new(move |_, _: &str| resume_unwind(Box::new(Payload(sender.clone()))));
        let mut logger = Logger { level: LogLevel::Info, write };
        // SAFETY: both outlive the call.
        unsafe { forward_message((&raw mut logger).cast(), 0, c"text".as_ptr()) };
        assert_eq!(was_refused.try_recv(), Ok(true));
    }
}
