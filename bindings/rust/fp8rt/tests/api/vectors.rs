//! The cases of tests/vectors/README.md, which every language must pass with the same bytes.

use crate::support::*;

macro_rules! data {
    ($($name:literal),+) => {
        include_bytes!(concat!("../../../../../tests/vectors/data/", $($name),+)).as_slice()
    };
}

macro_rules! codes_and_scales {
    ($name:literal) => {
        (data!($name, ".codes").to_vec(), data!($name, ".scales").to_vec())
    };
}

fn input(stream: &mut Stream, shape: [usize; 2], bytes: &[u8]) -> Tensor {
    let values = bytes.chunks(4).map(|bytes| f32::from_le_bytes(bytes.try_into().unwrap()));
    floats(stream, shape, &values.collect::<Vec<_>>())
}

fn inputs() -> (Stream, Tensor, Tensor) {
    let mut stream = cpu_stream();
    let x = input(&mut stream, [5, 136], data!("x.f32"));
    let w: Vec<_> = data!("w.bf16").chunks(2).map(|b| bf16::from_le_bytes([b[0], b[1]])).collect();
    let w = Tensor::from_slice(&mut stream, [130, 136], &w).unwrap();
    (stream, x, w)
}

fn quantize(stream: &mut Stream, scaler: &Scaler, x: &Tensor, block: Block) -> Result<Tensor> {
    let desc = TensorDesc::new(scaler.desc()?.format, x.shape()).block(block);
    let mut q = Tensor::zeros(stream, desc)?;
    stream.quantize(scaler, x, &mut q)?;
    Ok(q)
}

fn float_bytes(stream: &mut Stream, tensor: &Tensor) -> Result<Vec<u8>> {
    Ok(stream.download(tensor)?.into_iter().flat_map(f32::to_le_bytes).collect())
}

fn fp8_bytes(stream: &mut Stream, q: &Tensor) -> Result<(Vec<u8>, Vec<u8>)> {
    Ok((stream.download(q)?, float_bytes(stream, &q.scales()?)?))
}

#[test]
fn formats() -> Result<()> {
    let (mut stream, x, _) = inputs();
    for (format, expected) in [
        (E4M3Fn, codes_and_scales!("e4m3fn")),
        (E5M2, codes_and_scales!("e5m2")),
        (E4M3Fnuz, codes_and_scales!("e4m3fnuz")),
        (E5M2Fnuz, codes_and_scales!("e5m2fnuz")),
    ] {
        let scaler = Scaler::new(&stream, ScalerDesc::dynamic(format))?;
        let q = quantize(&mut stream, &scaler, &x, Block::Row)?;
        assert_eq!(fp8_bytes(&mut stream, &q)?, expected, "{format:?}");
    }
    Ok(())
}

#[test]
fn product() -> Result<()> {
    let (mut stream, x, w) = inputs();
    let scaler = exact_scaler(&stream);
    let x = quantize(&mut stream, &scaler, &x, Block::Tile1x128)?;
    let w = quantize(&mut stream, &scaler, &w, Block::Tile128x128)?;
    let bias = input(&mut stream, [1, 130], data!("bias.f32"));
    let mut y = zeros(&mut stream, F32, [5, 130]);
    stream.matmul_with(&x, &w.transposed()?, &mut y, MatmulOptions::new().bias(&bias))?;
    assert_eq!(float_bytes(&mut stream, &y)?, data!("product.f32"));
    Ok(())
}

#[test]
fn saving() -> Result<()> {
    let (mut stream, x, w) = inputs();
    let scaler = Scaler::new(&stream, ScalerDesc::delayed(E5M2).history(4).margin(1))?;
    quantize(&mut stream, &scaler, &x, Block::Tensor)?;
    stream.update(&scaler, None)?;
    quantize(&mut stream, &scaler, &w, Block::Tensor)?;
    assert_eq!(stream.save(&scaler)?, data!("scaler.saved"));
    Ok(())
}

#[test]
fn resuming() -> Result<()> {
    let (mut stream, x, _) = inputs();
    let scaler = Scaler::load(&stream, data!("scaler.saved"))?;
    stream.update(&scaler, None)?;
    let q = quantize(&mut stream, &scaler, &x, Block::Tensor)?;
    assert_eq!(fp8_bytes(&mut stream, &q)?, codes_and_scales!("resumed"));
    Ok(())
}
