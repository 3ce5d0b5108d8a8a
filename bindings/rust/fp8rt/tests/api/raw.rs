//! Memory and streams from elsewhere. The crate's own stand in for another library's.

use crate::support::*;

#[test]
fn a_borrowed_tensor_runs_on_a_borrowed_stream_and_can_move() -> Result<()> {
    let mut lender = stream();
    let buffer = floats(&mut lender, [1, 6], &X);
    let backwards = Layout::Strided { strides: [0, -1], scales_strides: [0, 0] };
    let desc = TensorDesc::new(F32, [1, 3]).layout(backwards);
    // SAFETY: both lenders outlive the borrowers, and all work is on one stream.
    let (mut stream, mut tensor) = unsafe {
        let stream = Stream::from_raw(lender.context(), lender.as_raw());
        let tensor = Tensor::from_raw(&stream, desc, buffer.address() + 8, 0)?;
        (stream, tensor)
    };
    assert_holds(&mut stream, &tensor, &[4.0, 2.0, 1.0]);

    // SAFETY: the same buffer.
    unsafe { tensor.set_address(buffer.address() + 20, 0) }?;
    assert_eq!((tensor.address(), tensor.desc().layout), (buffer.address() + 20, backwards));
    assert_holds(&mut stream, &tensor, &[2.0, -1.0, 0.0]);
    Ok(())
}

#[test]
fn host_memory_serves_the_cpu_as_codes_scales_and_state() -> Result<()> {
    let mut stream = cpu_stream();
    let (mut codes, mut scales) = ([0u8; 6], [0f32; 2]);
    let (mut first, mut second) = ([9f32; 5], [0f32; 5]);
    let x = floats(&mut stream, [2, 3], &X);
    let desc = TensorDesc::new(E4M3Fn, [2, 3]).block(Block::Row);
    let delayed = ScalerDesc::delayed(E4M3Fn).history(1);
    // SAFETY: the arrays are read only after the last call, and the CPU's calls finish on return.
    unsafe {
        let mut q =
            Tensor::from_raw(&stream, desc, codes.as_mut_ptr() as u64, scales.as_mut_ptr() as u64)?;
        stream.quantize(&exact_scaler(&stream), &x, &mut q)?;
        let mut scaler = Scaler::from_raw(&stream, delayed, first.as_mut_ptr() as u64)?;
        stream.initialize(&scaler)?;
        scaler.set_address(second.as_mut_ptr() as u64)?;
        stream.quantize_with(&scaler, &x, QuantizeOptions::new())?;
    }
    assert_eq!((codes, scales), ([0x68, 0x70, 0x78, 0, 0xF0, 0x78], [1.0 / 64.0, 1.0 / 128.0]));
    assert_eq!((first, second), ([0.0; 5], [0.0, 0.0, 4.0, 0.0, 0.0]));
    Ok(())
}

#[test]
fn a_footprint_is_what_the_library_would_allocate() -> Result<()> {
    let desc = TensorDesc::new(E4M3Fn, [3, 300]).block(Block::Tile1x128);
    let footprint = desc.lay_out()?;
    assert_eq!(footprint.desc.layout, Tensor::zeros(&mut stream(), desc)?.desc().layout);
    assert!(footprint.bytes > 3 * 300, "the pitch is padded");
    assert_eq!(footprint.scales_bytes, 3 * 3 * 4);
    Ok(())
}
