use fp8rt::{Context, DType, Queue, Scaler, ScalerDesc, Stream, Tensor, TensorDesc};

fn main() -> fp8rt::Result<()> {
    let mut stream = Stream::new(&Context::new()?)?;
    let scaler = Scaler::new(&stream, ScalerDesc::fixed(DType::E4M3Fn, 0.5))?;
    let x = Tensor::from_slice(&mut stream, [2, 3], &[1.0f32, 2.0, 4.0, 0.0, -1.0, 2.0])?;
    let mut q = Tensor::zeros(&mut stream, TensorDesc::new(DType::E4M3Fn, [2, 3]))?;
    let mut y = Tensor::zeros(&mut stream, TensorDesc::new(DType::F32, [2, 2]))?;

    stream.quantize(&scaler, &x, &mut q)?;
    stream.matmul(&q, &q.transposed()?, &mut y)?;
    assert_eq!(stream.download::<f32>(&y)?, [21.0, 6.0, 6.0, 5.0]);
    Ok(())
}
