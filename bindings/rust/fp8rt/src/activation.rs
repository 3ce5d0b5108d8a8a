use crate::{Output, sys};

c_enum! {
    /// An activation function.
    ActivationKind {
        /// Gated, it is SwiGLU.
        Silu = FP8RT_ACTIVATION_SILU,
        /// By erf. Gated, it is GeGLU.
        Gelu = FP8RT_ACTIVATION_GELU,
        /// GELU's approximation by tanh.
        GeluTanh = FP8RT_ACTIVATION_GELU_TANH,
        /// `max(x, 0)`.
        Relu = FP8RT_ACTIVATION_RELU,
        /// Its square.
        ReluSquared = FP8RT_ACTIVATION_RELU_SQUARED,
    }
}

/// An activation, for [`activation`](crate::Queue::activation) and
/// [`activation_backward`](crate::Queue::activation_backward).
#[derive(Clone, Copy, Debug)]
pub struct Activation {
    kind: ActivationKind,
    clamp: f32,
    packed: bool,
}

impl Activation {
    /// One without a clamp.
    pub fn new(kind: ActivationKind) -> Self {
        Self { kind, clamp: 0.0, packed: false }
    }

    setters! {
        /// If positive, first limits `x` to at most this, and `up` to within plus or minus this.
        clamp: f32,
        /// Says that `x` and its gradient are `[M, 2N]`, with the gate's columns and then up's.
        packed: bool,
    }

    pub(crate) fn to_raw(self) -> sys::fp8rt_activation_options {
        c_struct!(fp8rt_activation_options {
            activation: self.kind as i32,
            clamp: self.clamp,
            packed: self.packed.into(),
        })
    }
}

/// Where [`activation_backward`](crate::Queue::activation_backward) writes.
#[derive(Debug)]
pub struct ActivationGradients<'a> {
    pub(crate) x: Output<'a>,
    pub(crate) up: Option<Output<'a>>,
    pub(crate) y: Option<Output<'a>>,
}

impl<'a> ActivationGradients<'a> {
    /// The gradient of `x` alone.
    pub fn new(x: impl Into<Output<'a>>) -> Self {
        Self { x: x.into(), up: None, y: None }
    }

    /// Gets the gradient of `up`. Required exactly if there is one.
    #[must_use]
    pub fn up(self, up: impl Into<Output<'a>>) -> Self {
        Self { up: Some(up.into()), ..self }
    }

    /// Gets the forward result again, from the same read.
    #[must_use]
    pub fn y(self, y: impl Into<Output<'a>>) -> Self {
        Self { y: Some(y.into()), ..self }
    }
}
