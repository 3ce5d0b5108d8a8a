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
        /// `i32`, for offsets and ids.
        I32 = FP8RT_INT32,
        /// `i64`, for ids.
        I64 = FP8RT_INT64,
        /// FP8 up to 448: the format of checkpoints.
        E4M3Fn = FP8RT_E4M3FN,
        /// FP8 up to 57344.
        E5M2 = FP8RT_E5M2,
        /// FP8 up to 240, native on gfx942.
        E4M3Fnuz = FP8RT_E4M3FNUZ,
        /// FP8 up to 57344, native on gfx942.
        E5M2Fnuz = FP8RT_E5M2FNUZ,
        /// MXFP8's scales, which travel as `u8`: a byte `e` is 2^(e - 127), and 255 is NaN.
        E8M0Fnu = FP8RT_E8M0FNU,
    }
}

impl DType {
    /// Whether a tensor of this type holds codes and scales.
    pub fn is_fp8(self) -> bool {
        matches!(self, Self::E4M3Fn | Self::E5M2 | Self::E4M3Fnuz | Self::E5M2Fnuz)
    }
}

/// A type whose slices go to and from tensors. FP8 codes travel as `u8`.
#[diagnostic::on_unimplemented(note = "for i32 and i64, use `from_integers` and its kin")]
pub trait Element: Copy + Default + Plain {
    /// The dtype of a tensor made from such a slice.
    const DTYPE: DType;
}

/// The type of offsets or ids. It is no [`Element`], so that a slice such as `&[0x38; 4]` is of `u8`.
pub trait Integer: Copy + Default + Plain {
    /// The dtype of a tensor made from such a slice.
    const DTYPE: DType;
}

/// Seals [`Element`] and [`Integer`]: a download may write any bits, and an upload reads every byte.
pub trait Plain: Copy + Default {
    const HOST_DTYPE: DType;
}

macro_rules! elements {
    ($kind:ident: $($type:ty => $dtype:ident),+) => {$(
        impl Plain for $type {
            const HOST_DTYPE: DType = DType::$dtype;
        }
        impl $kind for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(Element: f32 => F32, f16 => F16, bf16 => Bf16, u8 => U8);
elements!(Integer: i32 => I32, i64 => I64);
