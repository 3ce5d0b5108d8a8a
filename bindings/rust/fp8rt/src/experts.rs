use crate::call::Call;
use crate::ffi::signed;
use crate::{ActivationKind, Recipe, Result, Tensor, TensorDesc, sys};

/// The whole of a mixture-of-experts (MoE) layer but its router, for
/// [`experts`](crate::Queue::experts) and [`experts_backward`](crate::Queue::experts_backward).
///
/// ```text
/// y[m] = sum over j of weights[m, j] * down[e] @ activation(up[e] @ x[m]),  with e = ids[m, j]
/// ```
///
/// Tokens are sorted on the device, so nothing waits and one graph serves any routing.
#[derive(Clone, Copy, Debug)]
pub struct Experts<'a> {
    recipe: Recipe,
    up: &'a Tensor,
    down: &'a Tensor,
    up_bias: Option<&'a Tensor>,
    down_bias: Option<&'a Tensor>,
    activation: ActivationKind,
    clamp: f32,
    fast_accum: bool,
    expected_rows: usize,
}

/// A router's choice of k experts for each of M tokens.
#[derive(Clone, Copy, Debug)]
pub struct Routing<'a> {
    /// `[M, k]` of `i32` or `i64`. One outside `0..G` adds nothing.
    pub ids: &'a Tensor,
    /// `[M, k]`.
    pub weights: &'a Tensor,
}

impl<'a> Experts<'a> {
    /// `up` is a stack `[G, I, H]`, or `[G, 2I, H]` with the gate's rows first, and `down` is
    /// `[G, H, I]`. Either is real, or already FP8.
    pub fn new(recipe: Recipe, up: &'a Tensor, down: &'a Tensor) -> Self {
        Self {
            recipe,
            up,
            down,
            up_bias: None,
            down_bias: None,
            activation: ActivationKind::Silu,
            clamp: 0.0,
            fast_accum: false,
            expected_rows: 0,
        }
    }

    setters! {
        /// Has a row for each expert, which is added to the product with `up`.
        up_bias: &'a Tensor,
        /// The same for `down`.
        down_bias: &'a Tensor,
        /// Takes the place of SiLU.
        activation: ActivationKind,
        /// As [in an activation](crate::Activation::clamp).
        clamp: f32,
        /// As [in a matmul](crate::MatmulOptions::fast_accum), for the forward pass alone.
        fast_accum: bool,
        /// Guesses how many ids are in range, and changes only the choice of kernel.
        expected_rows: usize,
    }

    /// Describes what the forward pass keeps for the backward pass.
    pub fn saved(&self, x: &Tensor, routing: Routing<'_>) -> TensorDesc {
        TensorDesc::new(x.dtype(), [routing.ids.elements(), self.up.shape()[0]])
    }

    /// Gives what both passes take: x, ids, weights, up and down, and the options.
    pub(crate) fn to_raw(
        self,
        x: &Tensor,
        routing: Routing<'_>,
        call: &mut Call<'_>,
    ) -> Result<([*const sys::fp8rt_tensor; 5], sys::fp8rt_experts_options)> {
        let inputs = [
            call.read("x", x)?,
            call.read("ids", routing.ids)?,
            call.read("weights", routing.weights)?,
            call.read("up", self.up)?,
            call.read("down", self.down)?,
        ];
        let options = c_struct!(fp8rt_experts_options {
            recipe: self.recipe as i32,
            activation: self.activation as i32,
            clamp: self.clamp,
            fast_accum: self.fast_accum.into(),
            expected_rows: signed("expected_rows", self.expected_rows)?,
            up_bias: call.read("up_bias", self.up_bias)?,
            down_bias: call.read("down_bias", self.down_bias)?,
        });
        Ok((inputs, options))
    }
}

/// Where [`experts_backward`](crate::Queue::experts_backward) writes. It computes only those that
/// are given, each shaped like its namesake.
#[derive(Debug, Default)]
pub struct ExpertsGradients<'a> {
    x: Option<&'a mut Tensor>,
    weights: Option<&'a mut Tensor>,
    up: Option<&'a mut Tensor>,
    down: Option<&'a mut Tensor>,
    up_bias: Option<&'a mut Tensor>,
    down_bias: Option<&'a mut Tensor>,
    pub(crate) accumulate: bool,
}

impl<'a> ExpertsGradients<'a> {
    /// None of them.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Gets the gradient of `x`, in its dtype.
        x: &'a mut Tensor,
        /// Gets that of the routing weights.
        weights: &'a mut Tensor,
        /// Gets that of the stack `up`.
        up: &'a mut Tensor,
        /// Gets that of the stack `down`.
        down: &'a mut Tensor,
        /// Gets that of `up_bias`.
        up_bias: &'a mut Tensor,
        /// Gets that of `down_bias`.
        down_bias: &'a mut Tensor,
        /// Adds to what the gradients of the stacks and of the biases hold.
        accumulate: bool,
    }

    pub(crate) fn into_raw(self, call: &mut Call<'_>) -> Result<sys::fp8rt_experts_gradients> {
        Ok(c_struct!(fp8rt_experts_gradients {
            x: call.write("grad_x", self.x)?,
            weights: call.write("grad_weights", self.weights)?,
            up: call.write("grad_up", self.up)?,
            down: call.write("grad_down", self.down)?,
            up_bias: call.write("grad_up_bias", self.up_bias)?,
            down_bias: call.write("grad_down_bias", self.down_bias)?,
        }))
    }
}
