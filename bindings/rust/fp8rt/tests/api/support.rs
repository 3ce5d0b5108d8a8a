use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::LazyLock;

pub use fp8rt::DType::*;
pub use fp8rt::*;

/// FP8 holds these exactly under a power-of-two scale, so every device gives the same sums.
pub const X: [f32; 6] = [1.0, 2.0, 4.0, 0.0, -1.0, 2.0];
pub const X_TIMES_ITS_TRANSPOSE: [f32; 4] = [21.0, 6.0, 6.0, 5.0];

/// On one context, so that a GPU compiles each kernel once.
pub fn stream() -> Stream {
    static CONTEXT: LazyLock<Context> = LazyLock::new(|| Context::new().unwrap());
    Stream::new(&CONTEXT).unwrap()
}

pub fn cpu_stream() -> Stream {
    Stream::new(&Context::builder().device("cpu").build().unwrap()).unwrap()
}

pub fn zeros(stream: &mut Stream, dtype: DType, shape: [usize; 2]) -> Tensor {
    Tensor::zeros(stream, TensorDesc::new(dtype, shape)).unwrap()
}

pub fn floats(stream: &mut Stream, shape: [usize; 2], values: &[f32]) -> Tensor {
    Tensor::from_slice(stream, shape, values).unwrap()
}

pub fn exact_scaler(stream: &Stream) -> Scaler {
    Scaler::new(stream, ScalerDesc::dynamic(E4M3Fn).power_of_two(true)).unwrap()
}

pub fn delayed_scaler(stream: &Stream) -> Scaler {
    Scaler::new(stream, ScalerDesc::delayed(E4M3Fn).history(2)).unwrap()
}

pub fn quantized_x(stream: &mut Stream) -> Tensor {
    let (x, mut q) = (floats(stream, [2, 3], &X), zeros(stream, E4M3Fn, [2, 3]));
    stream.quantize(&exact_scaler(stream), &x, &mut q).unwrap();
    q
}

#[track_caller]
pub fn assert_holds(stream: &mut Stream, tensor: &Tensor, expected: &[f32]) {
    assert_eq!(stream.download::<f32>(tensor).unwrap(), expected);
}

#[track_caller]
pub fn assert_fails(outcome: Result<impl Debug>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

pub struct TemporaryFolder(pub PathBuf);

impl TemporaryFolder {
    pub fn new(label: &str) -> Self {
        Self(std::env::temp_dir().join(format!("fp8rt-{label}-{}", std::process::id())))
    }
}

impl Drop for TemporaryFolder {
    fn drop(&mut self) {
        // It exists only if the library wrote something.
        let _ = std::fs::remove_dir_all(&self.0);
    }
}
