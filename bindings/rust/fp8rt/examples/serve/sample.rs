//! A small checkpoint, for running with no model at hand.

use fp8rt::bf16;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError};

pub const LAYER: &str = "model.layers.0.mlp.down_proj";

/// Neither size is a multiple of 128, so the blocks at two edges are partial.
pub fn checkpoint() -> Result<Vec<u8>, SafeTensorError> {
    let [n, k] = [200usize, 300];
    let tiles = [n.div_ceil(128), k.div_ceil(128)];
    // The low seven bits stay under 0x7F, which is NaN.
    let code = |value: f32| (value.abs() * 126.0) as u8 | u8::from(value < 0.0) << 7;
    let codes: Vec<u8> = noise().take(n * k).map(code).collect();
    let scales = noise().take(tiles[0] * tiles[1]).map(|value| (1.5 + value) / 448.0);
    let scales: Vec<u8> = scales.flat_map(f32::to_le_bytes).collect();
    let bias: Vec<u8> = noise().take(n).map(bf16::from_f32).flat_map(bf16::to_le_bytes).collect();
    serialize(&[
        (&format!("{LAYER}.weight"), Dtype::F8_E4M3, &[n, k], &codes),
        (&format!("{LAYER}.weight_scale_inv"), Dtype::F32, &tiles, &scales),
        (&format!("{LAYER}.bias"), Dtype::BF16, &[n], &bias),
    ])
}

pub fn serialize(tensors: &[(&str, Dtype, &[usize], &[u8])]) -> Result<Vec<u8>, SafeTensorError> {
    let mut views = Vec::new();
    for &(name, dtype, shape, bytes) in tensors {
        views.push((name, TensorView::new(dtype, shape.to_vec(), bytes)?));
    }
    safetensors::serialize(views, None)
}

/// Numbers from -1 to 1, the same in every run.
pub fn noise() -> impl Iterator<Item = f32> {
    let mut state = 1u32;
    std::iter::repeat_with(move || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        state as i32 as f32 / i32::MAX as f32
    })
}
