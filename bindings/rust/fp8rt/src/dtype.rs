use half::{bf16, f16};

c_enum! {
    /// The type of a tensor's elements.
    DType {
        /// `f32`.
        F32 = FP8RT_FLOAT32,
        /// [`f16`](struct@f16).
        F16 = FP8RT_FLOAT16,
        /// [`bf16`].
        Bf16 = FP8RT_BFLOAT16,
        /// Plain bytes, which can only be copied and transferred.
        U8 = FP8RT_UINT8,
        /// FP8 up to 448: the format of checkpoints.
        E4M3Fn = FP8RT_E4M3FN,
        /// FP8 up to 57344.
        E5M2 = FP8RT_E5M2,
        /// FP8 up to 240, native on gfx942.
        E4M3Fnuz = FP8RT_E4M3FNUZ,
        /// FP8 up to 57344, native on gfx942.
        E5M2Fnuz = FP8RT_E5M2FNUZ,
    }
}

impl DType {
    /// Whether a tensor of this type holds codes and scales.
    pub fn is_fp8(self) -> bool {
        matches!(self, Self::E4M3Fn | Self::E5M2 | Self::E4M3Fnuz | Self::E5M2Fnuz)
    }
}

/// A type whose slices go to and from tensors. FP8 codes travel as `u8`.
pub trait Element: Copy + Default + Plain {
    /// The dtype of a tensor made from such a slice.
    const DTYPE: DType;
}

/// Seals [`Element`]: a download may write any bits, and an upload reads every byte.
pub trait Plain {}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {$(
        impl Plain for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(f32 => F32, f16 => F16, bf16 => Bf16, u8 => U8);
