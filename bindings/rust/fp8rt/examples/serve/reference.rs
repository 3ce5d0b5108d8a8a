//! The layer's arithmetic on the host, without fp8rt.

use fp8rt::{Block, bf16};

use crate::checkpoint::Layer;

pub struct Reference {
    k: usize,
    weight: Vec<f32>,
    bias: Vec<f32>,
}

impl Reference {
    pub fn new(layer: &Layer<'_>) -> Self {
        let [n, k] = layer.shape;
        let scale = |row: usize, col: usize| match layer.block {
            Block::Tensor => layer.scales[0],
            Block::Row => layer.scales[row],
            _ => layer.scales[row / 128 * k.div_ceil(128) + col / 128],
        };
        let codes = layer.codes.iter().enumerate();
        let weight = codes.map(|(at, &code)| decode(code) * scale(at / k, at % k)).collect();
        Self { k, weight, bias: layer.bias.clone().unwrap_or_else(|| vec![0.0; n]) }
    }

    /// `norm(y - exact) / norm(exact)`, where `exact` is summed in `f64` from the same codes.
    pub fn relative_error(&self, x: &[bf16], y: &[f32]) -> f64 {
        assert_eq!(y.len(), x.len() / self.k * self.bias.len());
        let (mut error, mut norm) = (0.0, 0.0);
        for (x, y) in x.chunks(self.k).zip(y.chunks(self.bias.len())) {
            let x: Vec<f32> = x.chunks(128).flat_map(round_block).collect();
            for ((weights, &bias), &y) in self.weight.chunks(self.k).zip(&self.bias).zip(y) {
                let products = x.iter().zip(weights).map(|(&x, &w)| f64::from(x) * f64::from(w));
                let exact = products.sum::<f64>() + f64::from(bias);
                error += (f64::from(y) - exact).powi(2);
                norm += exact.powi(2);
            }
        }
        (error / f64::max(norm, f64::MIN_POSITIVE)).sqrt()
    }
}

/// Quantizes one block to e4m3fn, and gives the values that its codes stand for.
fn round_block(block: &[bf16]) -> impl Iterator<Item = f32> {
    let amax = block.iter().map(|value| value.to_f32().abs()).fold(0.0, f32::max);
    let multiplier = if amax == 0.0 { 1.0 } else { 448.0 / amax };
    block.iter().map(move |value| {
        let scaled = value.to_f32() * multiplier;
        let step = step_at((scaled.abs().to_bits() >> 23) as i32 - 127);
        (scaled / step).round_ties_even() * step * multiplier.recip()
    })
}

fn decode(code: u8) -> f32 {
    let (exponent, mantissa) = (code >> 3 & 0xF, code & 7);
    let steps = match (exponent, mantissa) {
        (0xF, 7) => f32::NAN,
        (0, _) => mantissa.into(),
        _ => (8 + mantissa).into(),
    };
    let magnitude = steps * step_at(i32::from(exponent) - 7);
    if code < 0x80 { magnitude } else { -magnitude }
}

/// The distance between e4m3fn's values from `2^exponent` up.
fn step_at(exponent: i32) -> f32 {
    2f32.powi(exponent.max(-6) - 3)
}
