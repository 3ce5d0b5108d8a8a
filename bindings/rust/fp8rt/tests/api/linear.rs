use crate::support::*;

#[test]
fn a_layer_gives_its_three_products() -> Result<()> {
    let mut stream = stream();
    let scaler = exact_scaler(&stream);
    let layer = Linear::new(Recipe::Row)
        .input_scaler(&scaler)
        .weight_scaler(&scaler)
        .gradient_scaler(&scaler);
    let x = floats(&mut stream, [2, 3], &X);
    let weight = floats(&mut stream, [1, 3], &[1.0, -2.0, 3.0]);
    let bias = floats(&mut stream, [1, 1], &[0.5]);
    let mut saved = Saved::new(
        Some(Tensor::zeros(&mut stream, layer.saved_input(&x, &weight)?)?),
        Some(Tensor::zeros(&mut stream, layer.saved_weight(&x, &weight)?)?),
    );
    assert_eq!(saved.input.as_ref().unwrap().desc().block, Block::Row);

    let mut y = zeros(&mut stream, F32, [2, 1]);
    stream.forward(layer, &x, &weight, Some(&bias), &mut y, Some(&mut saved))?;
    assert_holds(&mut stream, &y, &[9.5, 8.5]);

    let grad_y = floats(&mut stream, [2, 1], &[1.0, 2.0]);
    let [mut dx, mut dw, mut db] =
        [[2, 3], [1, 3], [1, 1]].map(|shape| zeros(&mut stream, F32, shape));
    stream.backward(
        layer,
        &grad_y,
        &saved,
        Gradients::new().x(&mut dx).weight(&mut dw).bias(&mut db),
    )?;
    stream.backward(layer, &grad_y, &saved, Gradients::new().bias(&mut db).accumulate(true))?;
    assert_holds(&mut stream, &dx, &[1.0, -2.0, 3.0, 2.0, -4.0, 6.0]);
    assert_holds(&mut stream, &dw, &[1.0, 0.0, 8.0]);
    assert_holds(&mut stream, &db, &[6.0]);

    let unsaved = stream.backward(layer, &grad_y, &Saved::default(), Gradients::new().x(&mut dx));
    assert_fails(unsaved, ErrorKind::Invalid, "saved_weight");
    Ok(())
}

#[test]
fn a_static_gradient_scaler_shows_its_overflow() -> Result<()> {
    let mut stream = stream();
    let scaler = Scaler::new(&stream, ScalerDesc::fixed(E4M3Fn, 1.0))?;
    let layer = Linear::new(Recipe::Tensor).gradient_scaler(&scaler);
    let saved = Saved::new(None, Some(quantized_x(&mut stream)));
    let grad_y = floats(&mut stream, [1, 3], &[1000.0; 3]);
    let mut dx = zeros(&mut stream, F32, [1, 2]);
    stream.backward(layer, &grad_y, &saved, Gradients::new().x(&mut dx))?;
    assert!(stream.download::<f32>(&dx)?[0].is_nan());
    Ok(())
}
