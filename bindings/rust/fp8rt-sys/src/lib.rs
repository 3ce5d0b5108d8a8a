//! Raw bindings to fp8rt's C ABI. `include/fp8rt.h` documents every item, and the `fp8rt` crate
//! wraps them safely.
//!
//! Enumerations are `i32` constants, because a newer library may give values that this crate does
//! not know. Structs grow, so end each literal with `..Default::default()`. That is all zeros, so
//! `struct_size` remains to be set.

#![no_std]

#[allow(missing_docs, non_camel_case_types, clippy::undocumented_unsafe_blocks)]
mod bindings;

pub use bindings::*;
