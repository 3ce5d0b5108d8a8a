//! Reads one FP8 layer or MLP block, as checkpoints save it.

use std::fmt;

use fp8rt::{Block, bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

#[derive(Debug)]
pub enum Part<'a> {
    Layer(Layer<'a>),
    Mlp(Box<Mlp<'a>>),
}

impl<'a> Part<'a> {
    pub fn parse(file: &'a [u8], name: &str, epsilon: f32) -> Result<Self, String> {
        let tensors = SafeTensors::deserialize(file)
            .map_err(|error| format!("not a whole safetensors file: {error}"))?;
        let prefix = format!("{name}.mlp.");
        if tensors.names().iter().any(|each| each.starts_with(&prefix)) {
            return Ok(Self::Mlp(Mlp::parse(&tensors, name, epsilon)?.into()));
        }
        Layer::parse(&tensors, name).map(Self::Layer)
    }

    /// The length of an input's rows.
    pub fn width(&self) -> usize {
        match self {
            Self::Layer(layer) => layer.shape[1],
            Self::Mlp(mlp) => mlp.gate.shape[1],
        }
    }
}

impl fmt::Display for Part<'_> {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, Layer { shape: [n, k], block, .. }) = match self {
            Self::Layer(layer) => ("a layer", layer),
            Self::Mlp(mlp) => ("an MLP block", &mlp.gate),
        };
        write!(to, "{kind} of {n}x{k}, {block:?} scales")
    }
}

/// RMSNorm and a SwiGLU MLP, under the names of Llama, Mistral and Qwen.
#[derive(Debug)]
pub struct Mlp<'a> {
    pub norm_weight: Vec<f32>,
    pub epsilon: f32,
    pub gate: Layer<'a>,
    pub up: Layer<'a>,
    pub down: Layer<'a>,
}

impl<'a> Mlp<'a> {
    fn parse(tensors: &SafeTensors<'a>, block: &str, epsilon: f32) -> Result<Self, String> {
        let layer = |name| Layer::parse(tensors, &format!("{block}.mlp.{name}_proj"));
        let (gate, up, down) = (layer("gate")?, layer("up")?, layer("down")?);
        let [hidden, width] = gate.shape;
        if [up.shape, down.shape] != [[hidden, width], [width, hidden]] {
            return Err(format!(
                "{block}.mlp has weights of {:?}, but they must be [H, K], [H, K] and [K, H]",
                [gate.shape, up.shape, down.shape]
            ));
        }
        // Gemma 2 and OLMo 2 have the same names, for norms in other places.
        if tensors.tensor(&format!("{block}.post_feedforward_layernorm.weight")).is_ok() {
            return Err(format!("{block} has a norm after its MLP, so it is no Llama-style block"));
        }
        let name = format!("{block}.post_attention_layernorm.weight");
        let norm = tensors.tensor(&name).map_err(|_| format!("there is no tensor {name}"))?;
        if norm.shape() != [width] {
            return Err(format!("{name} has shape {:?}, but must have [{width}]", norm.shape()));
        }
        Ok(Self { norm_weight: floats(&name, &norm)?, epsilon, gate, up, down })
    }
}

#[derive(Debug)]
pub struct Layer<'a> {
    /// `[N, K]`.
    pub shape: [usize; 2],
    /// In e4m3fn, straight from the file.
    pub codes: &'a [u8],
    pub block: Block,
    pub scales: Vec<f32>,
    pub bias: Option<Vec<f32>>,
}

impl<'a> Layer<'a> {
    fn parse(tensors: &SafeTensors<'a>, layer: &str) -> Result<Self, String> {
        let find = |suffix| {
            let name = format!("{layer}.{suffix}");
            tensors.tensor(&name).ok().map(|tensor| (name, tensor))
        };

        let (name, weight) = find("weight").ok_or(format!("there is no tensor {layer}.weight"))?;
        if weight.dtype() != Dtype::F8_E4M3 {
            return Err(format!("{name} is {:?}, but must be F8_E4M3", weight.dtype()));
        }
        let &[n @ (1..), k @ (1..)] = weight.shape() else {
            return Err(format!("{name} has shape {:?}, but must be [N, K]", weight.shape()));
        };

        // In spite of its name, `weight_scale_inv` multiplies the codes too.
        let (name, scales) = match (find("weight_scale_inv"), find("weight_scale")) {
            (Some(scales), None) | (None, Some(scales)) => scales,
            (found, _) => {
                let (both, and) =
                    if found.is_some() { ("both", "and") } else { ("neither", "nor") };
                return Err(format!(
                    "{name} has {both} {layer}.weight_scale_inv {and} {layer}.weight_scale"
                ));
            }
        };
        let tiles = [n.div_ceil(128), k.div_ceil(128)];
        let block = match scales.shape() {
            [] | [1] | [1, 1] => Block::Tensor,
            shape if shape == [n] || shape == [n, 1] => Block::Row,
            shape if shape == tiles => Block::Tile128x128,
            shape => {
                return Err(format!(
                    "{name} has shape {shape:?}, but a {n}x{k} weight takes \
                     [], [1], [1, 1], [{n}], [{n}, 1] or {tiles:?}"
                ));
            }
        };
        let scales = floats(&name, &scales)?;

        let bias = find("bias").map(|(name, bias)| match bias.shape() {
            shape if shape == [n] => floats(&name, &bias),
            shape => Err(format!("{name} has shape {shape:?}, but must have [{n}]")),
        });
        Ok(Self { shape: [n, k], codes: weight.data(), block, scales, bias: bias.transpose()? })
    }
}

/// Goes by bytes, since a file does not align its tensors.
fn floats(name: &str, tensor: &TensorView<'_>) -> Result<Vec<f32>, String> {
    let (size, decode): (_, fn(&[u8]) -> f32) = match tensor.dtype() {
        Dtype::F32 => (4, |b| f32::from_le_bytes([b[0], b[1], b[2], b[3]])),
        Dtype::F16 => (2, |b| f16::from_le_bytes([b[0], b[1]]).into()),
        Dtype::BF16 => (2, |b| bf16::from_le_bytes([b[0], b[1]]).into()),
        // A bare exponent. Its NaN, 0xFF, becomes an infinity, which is refused as well.
        Dtype::F8_E8M0 => (1, |b| f64::from_bits((u64::from(b[0]) + 1023 - 127) << 52) as f32),
        other => return Err(format!("{name} is {other:?}, but must be F32, F16, BF16 or F8_E8M0")),
    };
    let values: Vec<f32> = tensor.data().chunks_exact(size).map(decode).collect();
    match values.iter().find(|value| !value.is_finite()) {
        Some(value) => Err(format!("{name} holds {value}, but must be finite")),
        None => Ok(values),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sample::serialize;

    const WEIGHT: (&str, Dtype, &[usize], &[u8]) =
        ("l.weight", Dtype::F8_E4M3, &[2, 130], &[0x38; 260]);

    #[test]
    fn the_shape_of_the_scales_names_the_block() {
        let halves = [0x00, 0x40, 0x00, 0x3c];
        for (scales, block, values) in [
            (
                ("l.weight_scale", Dtype::F32, &[][..], &3f32.to_le_bytes()[..]),
                Block::Tensor,
                &[3.0][..],
            ),
            (("l.weight_scale", Dtype::F16, &[2, 1], &halves), Block::Row, &[2.0, 1.0]),
            (("l.weight_scale", Dtype::F16, &[2], &halves), Block::Row, &[2.0, 1.0]),
            (("l.weight_scale", Dtype::F16, &[1, 1], &halves[..2]), Block::Tensor, &[2.0]),
            (
                ("l.weight_scale_inv", Dtype::F8_E8M0, &[1, 2], &[128, 125]),
                Block::Tile128x128,
                &[2.0, 0.25],
            ),
            (
                ("l.weight_scale_inv", Dtype::BF16, &[1, 2], &halves),
                Block::Tile128x128,
                &[2.0, 0.0078125],
            ),
        ] {
            let file = serialize(&[WEIGHT, scales]).unwrap();
            let part = Part::parse(&file, "l", 1e-6).unwrap();
            let Part::Layer(layer) = &part else { panic!("{part}") };
            assert_eq!((layer.block, &layer.scales[..]), (block, values));

            let context = fp8rt::Context::new().unwrap();
            let x = [bf16::ONE; 130];
            let y = crate::Server::new(&context, &part, 1).unwrap().answer(&x).unwrap();
            assert!(crate::reference::Reference::new(&part).relative_error(&x, &y) < 1e-3);
        }
    }

    #[test]
    fn errors_name_the_tensor_and_the_cause() {
        let scale = ("l.weight_scale", Dtype::F32, &[1][..], &[0; 4][..]);
        for (tensors, expected) in [
            (&[scale][..], "no tensor l.weight"),
            (&[WEIGHT], "neither l.weight_scale_inv nor l.weight_scale"),
            (&[WEIGHT, scale, ("l.weight_scale_inv", Dtype::F16, &[1], &[0; 2])], "has both"),
            (&[WEIGHT, ("l.weight_scale", Dtype::F8_E8M0, &[1], &[0xff])], "must be finite"),
            (&[("l.weight", Dtype::F16, &[1, 1], &[0; 2])], "l.weight is F16"),
            (&[("l.weight", Dtype::F8_E4M3, &[2], &[0; 2])], "l.weight has shape [2]"),
            (
                &[WEIGHT, ("l.weight_scale", Dtype::F16, &[3], &[0; 6])],
                "l.weight_scale has shape [3]",
            ),
            (&[WEIGHT, ("l.weight_scale", Dtype::U8, &[1], &[0])], "l.weight_scale is U8"),
            (
                &[WEIGHT, ("l.weight_scale", Dtype::F16, &[1], &[0xff; 2])],
                "l.weight_scale holds NaN",
            ),
            (&[WEIGHT, scale, ("l.bias", Dtype::F16, &[1], &[0; 2])], "l.bias has shape [1]"),
        ] {
            let error = Part::parse(&serialize(tensors).unwrap(), "l", 1e-6).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
        let file = serialize(&[WEIGHT, scale]).unwrap();
        let error = Part::parse(&file[..file.len() - 1], "l", 1e-6).unwrap_err();
        assert!(error.contains("not a whole"));
    }

    #[test]
    fn a_block_of_another_kind_is_refused() {
        let file = crate::sample::checkpoint().unwrap();
        let sample = SafeTensors::deserialize(&file).unwrap().tensors();
        for (from, to, expected) in [
            ("post_attention", "input", "no tensor model.layers.0.post_attention_layernorm"),
            ("post_attention", "post_feedforward", "a norm after its MLP"),
            ("gate_proj", "gate_up_proj", "no tensor model.layers.0.mlp.gate_proj.weight"),
        ] {
            let renamed = sample.iter().map(|(name, tensor)| (name.replace(from, to), tensor));
            let file = safetensors::serialize(renamed, None).unwrap();
            let error = Part::parse(&file, crate::sample::BLOCK, 1e-6).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
