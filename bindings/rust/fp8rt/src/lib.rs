//! FP8 quantizing and scaled matmul for any shape, on GPUs and CPUs.
//!
//! ```
//! use fp8rt::{Context, DType, Queue, Scaler, ScalerDesc, Stream, Tensor, TensorDesc};
//!
//! let context = Context::new()?; // the best device
//! let mut stream = Stream::new(&context)?;
//! let scaler = Scaler::new(&stream, ScalerDesc::dynamic(DType::E4M3Fn))?;
//!
//! let x = Tensor::from_slice(&mut stream, [2, 3], &[1.0f32, 2.0, 7.0, 0.0, -1.0, 2.0])?;
//! let mut q = Tensor::zeros(&mut stream, TensorDesc::new(DType::E4M3Fn, [2, 3]))?;
//! let mut y = Tensor::zeros(&mut stream, TensorDesc::new(DType::F32, [2, 2]))?;
//!
//! stream.quantize(&scaler, &x, &mut q)?;
//! stream.matmul(&q, &q.transposed()?, &mut y)?;
//! assert_eq!(stream.download::<f32>(&y)?, [54.0, 12.0, 12.0, 5.0]);
//! # Ok::<(), fp8rt::Error>(())
//! ```
//!
//! A scale always means `real = code * scale`. The operations are the methods of [`Queue`].
//!
#![doc = include_str!("safety.md")]

#[macro_use]
mod macros;

mod activation;
pub mod cache;
mod call;
mod callback;
mod context;
mod context_builder;
mod dtype;
mod error;
mod event;
mod experts;
mod ffi;
mod graph;
mod group;
mod handover;
mod linear;
mod norm;
mod options;
mod output;
mod ownership;
mod plan;
mod queue;
mod scaler;
mod scaler_desc;
mod scaler_state;
mod stream;
mod tensor;
mod tensor_desc;
mod transfer;
mod tuning;

use fp8rt_sys as sys;
pub use half::{bf16, f16};

pub use activation::{Activation, ActivationGradients, ActivationKind};
pub use context::{Context, ContextInfo, Formats, version};
pub use context_builder::{ContextBuilder, LogLevel};
pub use dtype::{DType, Element, Integer};
pub use error::{Error, ErrorKind, Result};
pub use event::Event;
pub use experts::{Experts, ExpertsGradients, Routing};
pub use graph::{Graph, Recording};
pub use group::Group;
pub use handover::{Parcel, Resident};
pub use linear::{Gradients, Linear, Recipe, Saved};
pub use norm::{Norm, NormGradients, NormKind};
pub use options::{MatmulOptions, QuantizeOptions};
pub use output::Output;
pub use plan::Plan;
pub use queue::Queue;
pub use scaler::Scaler;
pub use scaler_desc::{Algorithm, Overflow, ScalerDesc, Scaling};
pub use scaler_state::ScalerState;
pub use stream::Stream;
pub use tensor::Tensor;
pub use tensor_desc::{Block, Footprint, Layout, TensorDesc};
pub use tuning::{Space, TuneProgress, TuneResult};

#[cfg(doctest)]
#[doc = include_str!("../../../../docs/rust.md")]
struct Manual;
