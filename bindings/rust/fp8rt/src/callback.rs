//! Runs the user's code on behalf of the library, which it may neither unwind into nor call.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

thread_local! {
    static RUNNING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside a callback, and so may hold the library's locks.
pub(crate) fn is_running() -> bool {
    RUNNING.get()
}

pub(crate) fn run<T>(callback: impl FnOnce() -> T) -> std::thread::Result<T> {
    let before = RUNNING.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(callback));
    RUNNING.set(before);
    outcome
}
