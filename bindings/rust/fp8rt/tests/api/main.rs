//! Tests through the public API, in one binary to link once. Most run on the default device.

mod compiling;
mod contexts;
mod coverage;
mod graphs;
mod groups;
mod linear;
mod norms;
mod operations;
mod ownership;
mod plans;
mod raw;
mod scalers;
mod support;
mod tensors;
mod threads;
mod vectors;
