//! Reads one FP8 layer, as checkpoints save it.

use fp8rt::{Block, bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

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
    pub fn parse(file: &'a [u8], layer: &str) -> Result<Self, String> {
        let tensors = SafeTensors::deserialize(file)
            .map_err(|error| format!("not a whole safetensors file: {error}"))?;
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
            let layer = Layer::parse(&file, "l").unwrap();
            assert_eq!((layer.block, &layer.scales[..]), (block, values));

            let context = fp8rt::Context::new().unwrap();
            let x = [bf16::ONE; 130];
            let y = crate::Server::new(&context, &layer, 1).unwrap().answer(&x).unwrap();
            assert!(crate::reference::Reference::new(&layer).relative_error(&x, &y) < 1e-3);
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
            let error = Layer::parse(&serialize(tensors).unwrap(), "l").unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
        let file = serialize(&[WEIGHT, scale]).unwrap();
        assert!(Layer::parse(&file[..file.len() - 1], "l").unwrap_err().contains("not a whole"));
    }
}
