//! A small checkpoint, for running with no model at hand.

use fp8rt::bf16;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError};

pub const BLOCK: &str = "model.layers.0";

/// Neither size is a multiple of 128, so the blocks at two edges are partial.
pub fn checkpoint() -> Result<Vec<u8>, SafeTensorError> {
    let [width, hidden] = [200usize, 300];
    let (mut noise, mut tensors) = (noise(), Vec::new());
    let mut add = |name: &str, dtype, shape: &[usize], encode: &dyn Fn(f32) -> Vec<u8>| {
        let bytes: Vec<u8> = noise.by_ref().take(shape.iter().product()).flat_map(encode).collect();
        tensors.push((format!("{BLOCK}.{name}"), dtype, shape.to_vec(), bytes));
    };
    // The low seven bits stay under 0x7F, which is NaN.
    let code = |value: f32| vec![(value.abs() * 126.0) as u8 | u8::from(value < 0.0) << 7];
    let scale = |value: f32| ((1.5 + value) / 1792.0).to_le_bytes().to_vec();
    let real = |value: f32| bf16::from_f32(value).to_le_bytes().to_vec();

    add("post_attention_layernorm.weight", Dtype::BF16, &[width], &|value| real(1.0 + value / 2.0));
    for (layer, shape) in
        [("gate", [hidden, width]), ("up", [hidden, width]), ("down", [width, hidden])]
    {
        let tiles = shape.map(|size| size.div_ceil(128));
        add(&format!("mlp.{layer}_proj.weight"), Dtype::F8_E4M3, &shape, &code);
        add(&format!("mlp.{layer}_proj.weight_scale_inv"), Dtype::F32, &tiles, &scale);
        add(&format!("mlp.{layer}_proj.bias"), Dtype::BF16, &shape[..1], &|value| {
            real(value / 4.0)
        });
    }
    let views =
        tensors.iter().map(|(name, dtype, shape, bytes)| (&**name, *dtype, &**shape, &**bytes));
    serialize(&views.collect::<Vec<_>>())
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
