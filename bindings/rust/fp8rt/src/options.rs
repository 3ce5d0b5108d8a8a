use crate::{ActivationKind, Scaler, Tensor};

/// The outputs and options of [`Queue::quantize_with`](crate::Queue::quantize_with). With no
/// output, the scaler only observes.
#[derive(Debug, Default)]
pub struct QuantizeOptions<'a> {
    pub(crate) out: Option<&'a mut Tensor>,
    pub(crate) out_transposed: Option<&'a mut Tensor>,
    pub(crate) amax: Option<&'a Tensor>,
    pub(crate) amax_transposed: Option<&'a Tensor>,
    pub(crate) ends: Option<&'a Tensor>,
    pub(crate) counts: Option<&'a Tensor>,
    pub(crate) config: Option<&'a str>,
}

impl<'a> QuantizeOptions<'a> {
    /// No output and no option.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Gets `x` in the scaler's format.
        out: &'a mut Tensor,
        /// Gets exactly what quantizing `x`'s transpose would give, with the same block as `out`.
        out_transposed: &'a mut Tensor,
        /// Stands in for `x`'s own amaxes: `f32`, shaped like `out`'s scales.
        amax: &'a Tensor,
        /// The same for `out_transposed`, unless blocks are the whole tensor or 128x128.
        amax_transposed: &'a Tensor,
        /// Groups `x`'s rows, as [in a matmul](MatmulOptions::ends). `out_transposed` is then a
        /// [padded transpose](crate::TensorDesc::padded_transpose).
        ends: &'a Tensor,
        /// As [in a matmul](MatmulOptions::counts).
        counts: &'a Tensor,
        /// Pins one of [`Plan::configs`](crate::Plan::configs).
        config: &'a str,
    }
}

/// The options of [`Queue::matmul_with`](crate::Queue::matmul_with).
#[derive(Clone, Copy, Debug, Default)]
pub struct MatmulOptions<'a> {
    pub(crate) bias: Option<&'a Tensor>,
    pub(crate) accumulate: bool,
    pub(crate) fast_accum: bool,
    pub(crate) residual: Option<&'a Tensor>,
    pub(crate) alpha: Option<f32>,
    pub(crate) beta: Option<f32>,
    pub(crate) activation: Option<ActivationKind>,
    pub(crate) out_scaler: Option<&'a Scaler>,
    pub(crate) ends: Option<&'a Tensor>,
    pub(crate) counts: Option<&'a Tensor>,
    pub(crate) expected_rows: usize,
    pub(crate) keep_unused_rows: bool,
    pub(crate) ragged_k: Option<usize>,
    pub(crate) config: Option<&'a str>,
}

impl<'a> MatmulOptions<'a> {
    /// The plain product.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Adds `[1, N]` values to each row, or with a stack `[G, N]`.
        bias: &'a Tensor,
        /// Adds `[M, N]` values, of `out`'s dtype unless that is FP8.
        residual: &'a Tensor,
        /// Makes `out` itself the residual.
        accumulate: bool,
        /// Multiplies the product.
        alpha: f32,
        /// Multiplies the residual.
        beta: f32,
        /// Comes last, after the bias and the residual.
        activation: ActivationKind,
        /// Lets a GPU keep sums in its short accumulator: a little faster, and less exact.
        fast_accum: bool,
        /// Quantizes the result. Required when `out` is FP8.
        out_scaler: &'a Scaler,
        /// Pins one of [`Plan::configs`](crate::Plan::configs).
        config: &'a str,
        /// `[1, G]` of `i32`: the row before which each group ends. Each group meets its own matrix
        /// of `b`. The device clamps them, so any values are safe.
        ends: &'a Tensor,
        /// Like `ends`. Keeps only so many of each group's first rows.
        counts: &'a Tensor,
        /// Guesses how many rows are in groups, and changes only the choice of kernel.
        expected_rows: usize,
        /// Leaves the rows of `out` that are in no group as they are, in place of 0.
        keep_unused_rows: bool,
    }

    /// Makes the groups divide K, as in a weight gradient, and `out` a stack. `a` is the
    /// [padded transpose](crate::TensorDesc::padded_transpose) of `total_rows` rows, and `b` the
    /// transposed view of another.
    #[must_use]
    pub fn ragged_k(self, total_rows: usize) -> Self {
        Self { ragged_k: Some(total_rows), ..self }
    }
}
