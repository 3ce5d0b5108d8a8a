//! The conventions of the C ABI: error records, handles, strings and buffers.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::fmt;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::ptr::{self, NonNull};

use crate::sys::{self, fp8rt_error, fp8rt_status};
use crate::{Error, Result, callback};

/// Makes one call of the library, which must fill the record that it is given if it fails.
pub(crate) fn check(call: impl FnOnce(*mut fp8rt_error) -> fp8rt_status) -> Result<()> {
    if callback::is_running() {
        return Err(Error::invalid("a callback from fp8rt cannot call fp8rt"));
    }
    // Zeroing 2 KB would be a good part of a call's time on the host.
    let mut record = MaybeUninit::<fp8rt_error>::uninit();
    let record = record.as_mut_ptr();
    // SAFETY: these write fields of the local above, and read none.
    let message = unsafe {
        (*record).struct_size = size_of::<fp8rt_error>() as u32;
        (*record).message[0] = 0;
        (&raw const (*record).message).cast()
    };
    match call(record) {
        sys::FP8RT_OK => Ok(()),
        // SAFETY: the message is initialized up to a final zero.
        status => Err(Error::from_status(status, unsafe { string(message) })),
    }
}

/// Owns one of the library's objects.
pub(crate) struct Handle<T> {
    pointer: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T),
}

// SAFETY: the header lets any thread use and destroy a handle.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: it also lets threads share one, but for plans, which opt out, and a few calls, whose
// wrappers take `&mut`.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    /// If `create` succeeds, it has stored a new object that `destroy` frees.
    pub(crate) unsafe fn new(
        destroy: unsafe extern "C" fn(*mut T),
        create: impl FnOnce(*mut *mut T, *mut fp8rt_error) -> fp8rt_status,
    ) -> Result<Self> {
        let mut pointer = ptr::null_mut();
        check(|error| create(&mut pointer, error))?;
        Ok(Self { pointer: NonNull::new(pointer).expect("success gives a handle"), destroy })
    }

    pub(crate) fn get(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // A callback may not enter the library, so what it drops is leaked.
        if !callback::is_running() {
            // SAFETY: this is the object's only owner.
            unsafe { (self.destroy)(self.get()) }
        }
    }
}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pointer.fmt(formatter)
    }
}

/// A string argument that may be NULL.
pub(crate) struct Text(Option<CString>);

impl Text {
    pub(crate) fn new(name: &str, text: Option<impl AsRef<OsStr>>) -> Result<Self> {
        let Some(text) = text else { return Ok(Self(None)) };
        let text = text.as_ref();
        CString::new(text.as_bytes())
            .map(|text| Self(Some(text)))
            .map_err(|_| Error::invalid(format!("{name} is {text:?}, but cannot hold a zero byte")))
    }

    pub(crate) fn get(&self) -> *const c_char {
        self.0.as_deref().map_or(ptr::null(), CStr::as_ptr)
    }
}

/// # Safety
/// `text` leads to a string that ends with a zero.
pub(crate) unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// Collects the answer of a call that takes (buffer, capacity, size).
pub(crate) fn bytes(
    mut call: impl FnMut(*mut c_char, u64, *mut u64, *mut fp8rt_error) -> fp8rt_status,
) -> Result<Vec<u8>> {
    let mut size = 0;
    check(|error| call(ptr::null_mut(), 0, &mut size, error))?;
    // The answer can grow between two calls, as when another thread tunes.
    loop {
        let capacity = size;
        let mut buffer = vec![0u8; capacity as usize];
        let outcome = check(|error| call(buffer.as_mut_ptr().cast(), capacity, &mut size, error));
        if size <= capacity {
            buffer.truncate(size as usize);
            return outcome.map(|()| buffer);
        }
    }
}

pub(crate) fn text(
    call: impl FnMut(*mut c_char, u64, *mut u64, *mut fp8rt_error) -> fp8rt_status,
) -> Result<String> {
    Ok(String::from_utf8_lossy(&bytes(call)?).trim_end_matches('\0').to_owned())
}

pub(crate) fn lines(
    call: impl FnMut(*mut c_char, u64, *mut u64, *mut fp8rt_error) -> fp8rt_status,
) -> Result<Vec<String>> {
    Ok(text(call)?.lines().map(String::from).collect())
}

/// Converts a count to the ABI's signed type.
pub(crate) fn signed<T: TryFrom<usize>>(name: &str, count: usize) -> Result<T> {
    T::try_from(count).map_err(|_| Error::invalid(format!("{name} is {count}, which is too large")))
}
