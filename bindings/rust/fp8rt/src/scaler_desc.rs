use crate::{DType, Result, ffi, sys};

c_enum! {
    /// Where a scaler's scales come from.
    Scaling {
        /// Each tensor's own amax, for any block.
        Dynamic = FP8RT_SCALING_DYNAMIC,
        /// The amaxes of earlier steps, for the whole tensor.
        Delayed = FP8RT_SCALING_DELAYED,
        /// The caller, for the whole tensor.
        Static = FP8RT_SCALING_STATIC,
    }
}

c_enum! {
    /// Which amax of its history a delayed scaler follows.
    Algorithm {
        /// The largest.
        Max = FP8RT_ALGORITHM_MAX,
        /// The newest.
        MostRecent = FP8RT_ALGORITHM_MOST_RECENT,
    }
}

c_enum! {
    /// What a static scaler writes for a value beyond the format's range.
    Overflow {
        /// The largest code.
        Saturate = FP8RT_OVERFLOW_SATURATE,
        /// NaN, which a loss scaler notices.
        Nan = FP8RT_OVERFLOW_NAN,
    }
}

/// How a [`Scaler`](crate::Scaler) chooses scales. Setting what does not apply to its kind is an
/// error.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ScalerDesc {
    /// The kind.
    pub scaling: Scaling,
    /// One of the FP8 dtypes.
    pub format: DType,
    /// Headroom, in powers of two.
    pub margin: usize,
    /// Whether scales are rounded up to a power of two.
    pub power_of_two: bool,
    /// Steps remembered. 0 means 1024 for a delayed scaler.
    pub history: usize,
    /// Which amax of the history counts.
    pub algorithm: Algorithm,
    /// What is written for a value that is too large.
    pub overflow: Overflow,
    /// A static scaler's scale.
    pub scale: f32,
}

impl ScalerDesc {
    /// Scales from each tensor's own amax.
    pub fn dynamic(format: DType) -> Self {
        Self {
            scaling: Scaling::Dynamic,
            format,
            margin: 0,
            power_of_two: false,
            history: 0,
            algorithm: Algorithm::Max,
            overflow: Overflow::Saturate,
            scale: 0.0,
        }
    }

    /// Scales from the amaxes of earlier steps.
    pub fn delayed(format: DType) -> Self {
        Self { scaling: Scaling::Delayed, ..Self::dynamic(format) }
    }

    /// A static scale, from 2^-126 to 2^126.
    pub fn fixed(format: DType, scale: f32) -> Self {
        Self { scaling: Scaling::Static, scale, ..Self::dynamic(format) }
    }

    setters! {
        /// Dynamic and delayed: sets the headroom, from 0 to 16.
        margin: usize,
        /// Dynamic and delayed: rounds scales up to a power of two.
        power_of_two: bool,
        /// Delayed: sets the steps remembered, up to 2^20.
        history: usize,
        /// Delayed: sets which amax counts.
        algorithm: Algorithm,
        /// Static: sets what an overflow gives.
        overflow: Overflow,
    }

    pub(crate) fn to_raw(self) -> Result<sys::fp8rt_scaler_desc> {
        Ok(c_struct!(fp8rt_scaler_desc {
            scaling: self.scaling as i32,
            format: self.format as i32,
            margin: ffi::signed("margin", self.margin)?,
            power_of_two: self.power_of_two.into(),
            history: ffi::signed("history", self.history)?,
            algorithm: self.algorithm as i32,
            overflow: self.overflow as i32,
            scale: self.scale,
        }))
    }

    pub(crate) fn from_raw(raw: &sys::fp8rt_scaler_desc) -> Result<Self> {
        Ok(Self {
            scaling: raw.scaling.try_into()?,
            format: raw.format.try_into()?,
            margin: raw.margin as usize,
            power_of_two: raw.power_of_two != 0,
            history: raw.history as usize,
            algorithm: raw.algorithm.try_into()?,
            overflow: raw.overflow.try_into()?,
            scale: raw.scale,
        })
    }
}
