//! The compiled kernels and tuning results on disk. A folder of `None` is the default cache.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::ffi::{self, Text, check};
use crate::{Result, sys};

c_enum! {
    /// One of the two things that a cache holds.
    Part {
        /// Compiled kernels.
        Kernels = FP8RT_CACHE_KERNELS,
        /// Tuning results.
        Tuning = FP8RT_CACHE_TUNING,
    }
}

/// One file of a cache. Of a damaged one, only the path may be known.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Whether it is a kernel or a tuning result.
    pub part: Part,
    /// Where it is.
    pub path: PathBuf,
    /// Its size.
    pub bytes: u64,
    /// The kernel's line, or the tuned problem and its winner.
    pub contents: String,
    /// The architecture, or the GPU model that was tuned.
    pub target: String,
    /// The compiler that made it.
    pub compiler: String,
    /// What is wrong with it.
    pub damage: Option<String>,
}

/// Reads and verifies every file of a cache.
pub fn entries(folder: Option<&Path>) -> Result<Vec<Entry>> {
    let folder = Text::new("folder", folder)?;
    let mut entries = Vec::<Entry>::new();
    let user = (&raw mut entries).cast();
    // SAFETY: the library calls back on this thread, during the call.
    check(|error| unsafe { sys::fp8rt_cache_visit(folder.get(), Some(collect), user, error) })?;
    Ok(entries)
}

/// Deletes the cache's own files of one part, and nothing else in the folder.
pub fn clear(folder: Option<&Path>, part: Part) -> Result<()> {
    let folder = Text::new("folder", folder)?;
    // SAFETY: the text is live.
    check(|error| unsafe { sys::fp8rt_cache_clear(folder.get(), part as i32, error) })
}

unsafe extern "C" fn collect(user: *mut c_void, entry: *const sys::fp8rt_cache_entry) {
    // SAFETY: `user` is the vector in `entries`, and `entry` with its strings lasts until this
    // returns.
    unsafe {
        let entry = &*entry;
        (*user.cast::<Vec<Entry>>()).push(Entry {
            part: if entry.is_tuning != 0 { Part::Tuning } else { Part::Kernels },
            path: OsStr::from_bytes(CStr::from_ptr(entry.path).to_bytes()).into(),
            bytes: entry.bytes,
            contents: ffi::string(entry.contents),
            target: ffi::string(entry.target),
            compiler: ffi::string(entry.compiler),
            damage: Some(ffi::string(entry.damage)).filter(|text| !text.is_empty()),
        });
    }
}
