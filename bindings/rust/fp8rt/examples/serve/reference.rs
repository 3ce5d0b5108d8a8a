//! The same arithmetic on the host, without fp8rt. It rounds where the device does.

use fp8rt::{Block, bf16};

use crate::checkpoint::{Layer, Part};

pub enum Reference<'a> {
    Layer(Dense),
    Mlp { norm_weight: &'a [f32], epsilon: f32, layers: [Dense; 3] },
}

impl<'a> Reference<'a> {
    pub fn new(part: &'a Part<'_>) -> Self {
        match part {
            Part::Layer(layer) => Self::Layer(Dense::new(layer)),
            Part::Mlp(mlp) => Self::Mlp {
                norm_weight: &mlp.norm_weight,
                epsilon: mlp.epsilon,
                layers: [&mlp.gate, &mlp.up, &mlp.down].map(Dense::new),
            },
        }
    }

    /// `norm(y - exact) / norm(exact)`. A block's residual is taken from both, so that it cannot
    /// hide an error.
    pub fn relative_error(&self, x: &[bf16], y: &[f32]) -> f64 {
        let (Self::Layer(first) | Self::Mlp { layers: [first, ..], .. }) = self;
        let exact: Vec<_> = x.chunks(first.k).flat_map(|row| self.answer(row)).collect();
        assert_eq!(y.len(), exact.len());
        let (mut error, mut norm) = (0.0, 0.0);
        for (at, (&y, exact)) in y.iter().zip(exact).enumerate() {
            let residual = if matches!(self, Self::Mlp { .. }) { x[at].to_f64() } else { 0.0 };
            error += (f64::from(y) - exact).powi(2);
            norm += (exact - residual).powi(2);
        }
        (error / f64::max(norm, f64::MIN_POSITIVE)).sqrt()
    }

    fn answer(&self, row: &[bf16]) -> Vec<f64> {
        let (norm_weight, epsilon, [gate, up, down]) = match self {
            Self::Layer(layer) => return layer.multiply(row),
            Self::Mlp { norm_weight, epsilon, layers } => (*norm_weight, *epsilon, layers),
        };
        let narrow = |value: f64| bf16::from_f32(value as f32);
        let rounded = |value| narrow(value).to_f64();
        let mean_square = row.iter().map(|x| x.to_f64().powi(2)).sum::<f64>() / row.len() as f64;
        let rms = (mean_square + f64::from(epsilon)).sqrt();
        let normed = row.iter().zip(norm_weight).map(|(x, &w)| x.to_f64() / rms * f64::from(w));
        let normed: Vec<_> = normed.map(narrow).collect();
        let [gate, up] = [gate, up].map(|layer| layer.multiply(&normed).into_iter().map(rounded));
        let gated = gate.zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up);
        let update = down.multiply(&gated.map(narrow).collect::<Vec<_>>());
        row.iter().zip(update).map(|(x, update)| rounded(x.to_f64() + update)).collect()
    }
}

pub struct Dense {
    k: usize,
    weight: Vec<f32>,
    bias: Vec<f32>,
}

impl Dense {
    fn new(layer: &Layer<'_>) -> Self {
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

    /// Sums in `f64`, from the same codes.
    fn multiply(&self, row: &[bf16]) -> Vec<f64> {
        let x: Vec<f32> = row.chunks(128).flat_map(round_block).collect();
        let sums = self.weight.chunks(self.k).map(|weights| {
            x.iter().zip(weights).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum::<f64>()
        });
        sums.zip(&self.bias).map(|(sum, &bias)| sum + f64::from(bias)).collect()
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
