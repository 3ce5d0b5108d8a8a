use crate::call::Call;
use crate::{Error, Output, Result, Tensor, sys};

c_enum! {
    /// A way to normalize a row.
    NormKind {
        /// RMSNorm: `x / sqrt(mean(x^2) + epsilon)`.
        Rms = FP8RT_NORM_RMS,
        /// LayerNorm: the same of `x - mean(x)`.
        Layer = FP8RT_NORM_LAYER,
    }
}

/// A norm of each row, for [`norm`](crate::Queue::norm) and
/// [`norm_backward`](crate::Queue::norm_backward).
#[derive(Clone, Copy, Debug)]
pub struct Norm<'a> {
    kind: NormKind,
    epsilon: f32,
    zero_centered: bool,
    weight: Option<&'a Tensor>,
    bias: Option<&'a Tensor>,
}

impl<'a> Norm<'a> {
    /// One without a weight or a bias. `epsilon` is positive.
    pub fn new(kind: NormKind, epsilon: f32) -> Self {
        Self { kind, epsilon, zero_centered: false, weight: None, bias: None }
    }

    setters! {
        /// Multiplies each row by `[1, N]` values.
        weight: &'a Tensor,
        /// Then adds `[1, N]` values.
        bias: &'a Tensor,
        /// Multiplies by `1 + weight`, as Gemma does.
        zero_centered: bool,
    }

    pub(crate) fn to_raw(self, call: &mut Call<'_>) -> Result<sys::fp8rt_norm_options> {
        // C would take it for its default.
        if self.epsilon == 0.0 {
            return Err(Error::invalid("epsilon is 0, but must be positive"));
        }
        Ok(c_struct!(fp8rt_norm_options {
            norm: self.kind as i32,
            epsilon: self.epsilon,
            zero_centered: self.zero_centered.into(),
            weight: call.read("weight", self.weight)?,
            bias: call.read("bias", self.bias)?,
        }))
    }
}

/// Where [`norm_backward`](crate::Queue::norm_backward) writes.
#[derive(Debug)]
pub struct NormGradients<'a> {
    pub(crate) x: Output<'a>,
    pub(crate) weight: Option<&'a mut Tensor>,
    pub(crate) bias: Option<&'a mut Tensor>,
    pub(crate) accumulate: bool,
}

impl<'a> NormGradients<'a> {
    /// The gradient of `x` alone.
    pub fn new(x: impl Into<Output<'a>>) -> Self {
        Self { x: x.into(), weight: None, bias: None, accumulate: false }
    }

    setters! {
        /// Gets the weight's gradient, `[1, N]`.
        weight: &'a mut Tensor,
        /// Gets the bias's.
        bias: &'a mut Tensor,
        /// Adds to what `weight` and `bias` hold.
        accumulate: bool,
    }
}
