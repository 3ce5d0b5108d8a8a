use crate::support::*;

#[test]
fn each_element_type_goes_in_and_out() -> Result<()> {
    fn round_trip<T: Element + PartialEq + std::fmt::Debug>(values: [T; 6]) -> Result<()> {
        let mut stream = stream();
        let tensor = Tensor::from_slice(&mut stream, [2, 3], &values)?;
        assert_eq!((tensor.dtype(), tensor.shape()), (T::DTYPE, [2, 3]));
        assert_eq!(stream.download::<T>(&tensor)?, values);
        Ok(())
    }
    round_trip(X)?;
    round_trip(X.map(f16::from_f32))?;
    round_trip(X.map(bf16::from_f32))?;
    round_trip([1u8, 2, 3, 4, 5, 255])
}

#[test]
fn a_slice_must_have_the_tensors_type_and_size() {
    let mut stream = stream();
    let mut tensor = zeros(&mut stream, Bf16, [2, 3]);
    assert_fails(stream.upload(&mut tensor, &[f16::ONE; 6]), ErrorKind::Invalid, "6 of F16");
    assert_fails(stream.download_into(&tensor, &mut [bf16::ONE; 5]), ErrorKind::Invalid, "2x3");
    let desc = TensorDesc::new(E4M3Fn, [2, 1]).block(Block::Row);
    let short = Tensor::from_codes(&mut stream, desc, &[0; 2], &[1.0]);
    assert_fails(short, ErrorKind::Invalid, "scales holds 1 of F32, but must hold 2x1");
}

#[test]
fn a_call_is_refused_before_it_allocates() -> Result<()> {
    let (mut stream, vast) = (stream(), [1 << 23; 2]);
    for shape in [vast, [usize::MAX; 2]] {
        let from_slice = Tensor::from_slice(&mut stream, shape, &[0f32]);
        assert_fails(from_slice, ErrorKind::Invalid, "the slice holds 1 of F32");
    }
    for (dtype, words) in [(E4M3Fn, "codes holds 1 of U8"), (U8, "dtype is U8")] {
        let from_codes = Tensor::from_codes(&mut stream, TensorDesc::new(dtype, vast), &[0], &[]);
        assert_fails(from_codes, ErrorKind::Invalid, words);
    }
    let placeholder = Tensor::placeholder(stream.context(), TensorDesc::new(F32, vast))?;
    assert_fails(stream.download::<f32>(&placeholder), ErrorKind::NotOwner, "placeholder");
    let x = zeros(&mut stream, F32, [2, 3]);
    assert_fails(stream.download::<f16>(&x), ErrorKind::Invalid, "the result holds 6 of F16");
    Ok(())
}

#[test]
fn new_memory_takes_an_order_and_no_strides() -> Result<()> {
    let mut stream = stream();
    let desc = quantized_x(&mut stream).desc();
    let repeating = desc.layout(Layout::Strided { strides: [0; 2], scales_strides: [0; 2] });
    for desc in [desc, repeating] {
        assert_fails(Tensor::zeros(&mut stream, desc), ErrorKind::Invalid, "Layout::RowMajor");
        let from_codes = Tensor::from_codes(&mut stream, desc, &[0; 6], &[1.0]);
        assert_fails(from_codes, ErrorKind::Invalid, "Layout::RowMajor");
    }
    assert_eq!(Tensor::zeros(&mut stream, desc.layout(Layout::RowMajor))?.desc(), desc);
    Ok(())
}

#[test]
fn new_tensors_hold_zeros_where_others_were_freed() -> Result<()> {
    let mut stream = stream();
    for layout in [Layout::RowMajor, Layout::ColumnMajor].repeat(4) {
        let desc = TensorDesc::new(E5M2, [5, 300]).block(Block::Tile1x128).layout(layout);
        drop(Tensor::from_codes(&mut stream, desc, &[0xFF; 1500], &[9.0; 15])?);
        let tensor = Tensor::zeros(&mut stream, desc)?;
        assert_eq!(stream.download::<u8>(&tensor)?, [0; 1500]);
        assert_holds(&mut stream, &tensor.scales()?, &[0.0; 15]);
    }
    let empty = zeros(&mut stream, F32, [0, 3]);
    assert_holds(&mut stream, &empty, &[]);
    Ok(())
}

#[test]
fn mxfp8_scales_travel_as_bytes() -> Result<()> {
    let mut stream = stream();
    let desc = TensorDesc::new(E5M2, [2, 1]).block(Block::Tile1x32);
    let ones = [0x3C; 2];
    let tensor = Tensor::from_mx_codes(&mut stream, desc, &ones, &[126, 130])?;
    assert_eq!(stream.download::<u8>(&tensor.scales()?)?, [126, 130]);
    let mut values = zeros(&mut stream, F32, [2, 1]);
    stream.dequantize(&tensor, &mut values)?;
    assert_holds(&mut stream, &values, &[0.5, 8.0]);
    let from_floats = Tensor::from_codes(&mut stream, desc, &ones, &[0.5, 8.0]);
    assert_fails(from_floats, ErrorKind::Invalid, "of U8");
    Ok(())
}

#[test]
fn views_alias_their_source_and_outlive_it() -> Result<()> {
    let mut stream = stream();
    let x = floats(&mut stream, [2, 3], &X);
    stream.upload(&mut x.rows(1..=1)?, &[7.0f32, 8.0, 9.0])?;
    let view = x.transposed()?.rows(1..)?;
    drop(x);
    assert_holds(&mut stream, &view, &[2.0, 8.0, 4.0, 9.0]);
    Ok(())
}

#[test]
fn bad_shapes_and_ranges_are_named() {
    let mut stream = stream();
    let x = zeros(&mut stream, F32, [2, 3]);
    assert_fails(x.rows(1..3), ErrorKind::Invalid, "within the 2 rows");
    assert_fails(x.rows(3..), ErrorKind::Invalid, "3..2 end before they start");
    assert_fails(x.rows(..=usize::MAX), ErrorKind::Invalid, "too large");
    assert_fails(x.scales(), ErrorKind::Invalid, "only FP8 tensors have scales");
    let huge = TensorDesc::new(F32, [1 << 40, 1 << 40]);
    assert_fails(Tensor::zeros(&mut stream, huge), ErrorKind::Invalid, "too large");
}

#[test]
fn elements_repeat_only_if_asked_to() -> Result<()> {
    let mut stream = stream();
    let row = floats(&mut stream, [1, 2], &[1.0, 2.0]);
    let (desc, strides, scales_strides) = (TensorDesc::new(F32, [2, 2]), [0, 1], [0; 2]);
    let strided = desc.layout(Layout::Strided { strides, scales_strides });
    assert_fails(Tensor::placeholder(stream.context(), strided), ErrorKind::Invalid, "row_stride");
    let broadcast = desc.layout(Layout::Broadcast { strides, scales_strides });
    // SAFETY: `row` outlives it, and is only read.
    let twice = unsafe { Tensor::from_raw(&stream, broadcast, row.address(), 0) }?;
    assert_eq!(twice.desc(), broadcast);
    assert_holds(&mut stream, &twice, &[1.0, 2.0, 1.0, 2.0]);

    let rows = TensorDesc::new(E4M3Fn, [2, 2]).layout(broadcast.layout).block(Block::Row);
    assert_eq!(Tensor::placeholder(stream.context(), rows)?.desc().layout, broadcast.layout);
    Ok(())
}

#[test]
fn rows_that_share_a_scale_are_no_output() -> Result<()> {
    let mut stream = stream();
    let (q, scaler) = (quantized_x(&mut stream), exact_scaler(&stream));
    let large = floats(&mut stream, [1, 3], &[100.0; 3]);
    let refused = stream.quantize(&scaler, &large, &mut q.rows(1..)?);
    assert_fails(refused, ErrorKind::Invalid, "shares a scale");
    let mut values = zeros(&mut stream, F32, [2, 3]);
    stream.dequantize(&q, &mut values)?;
    assert_holds(&mut stream, &values, &X);
    Ok(())
}
