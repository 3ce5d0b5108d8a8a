use std::fmt;

use crate::{ffi, sys};

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its text names the argument, its value and the rule. A refused call changes nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
}

/// What sort of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The call breaks a rule.
    Invalid,
    /// The call makes sense, but fp8rt does not do that.
    Unsupported,
    /// The host or the device is out of memory.
    OutOfMemory,
    /// A device, driver or compiler is absent or unusable.
    Unavailable,
    /// A kernel did not compile.
    CompileFailed,
    /// The driver reported an error.
    DeviceFailed,
    /// A file of the cache could not be used.
    FileFailed,
    /// A callback asked to stop.
    Cancelled,
    /// A bug in fp8rt, or a status from a newer library.
    Internal,
    /// The stream may not use that memory: see [the rule](crate#why-safe-code-cannot-race).
    NotOwner,
}

impl Error {
    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Box<str>>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<Box<str>>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn from_status(status: sys::fp8rt_status, message: String) -> Self {
        let kind = match status {
            sys::FP8RT_INVALID => ErrorKind::Invalid,
            sys::FP8RT_UNSUPPORTED => ErrorKind::Unsupported,
            sys::FP8RT_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            sys::FP8RT_UNAVAILABLE => ErrorKind::Unavailable,
            sys::FP8RT_COMPILE_FAILED => ErrorKind::CompileFailed,
            sys::FP8RT_DEVICE_FAILED => ErrorKind::DeviceFailed,
            sys::FP8RT_FILE_FAILED => ErrorKind::FileFailed,
            sys::FP8RT_CANCELLED => ErrorKind::Cancelled,
            _ => {
                // SAFETY: every status, known or not, has a static name.
                let name = unsafe { ffi::string(sys::fp8rt_status_name(status)) };
                return Self::new(ErrorKind::Internal, format!("{message} ({name})"));
            }
        };
        Self::new(kind, message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
