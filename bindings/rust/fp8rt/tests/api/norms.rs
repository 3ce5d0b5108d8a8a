//! Norms and activations against their formulas, and gradients against finite differences.

use crate::support::*;

fn row(stream: &mut Stream, values: &[f64]) -> Tensor {
    let narrow: Vec<f32> = values.iter().map(|&value| value as f32).collect();
    floats(stream, [1, values.len()], &narrow)
}

#[track_caller]
fn assert_near(stream: &mut Stream, tensor: &Tensor, expected: &[f64]) {
    let found = stream.download::<f32>(tensor).unwrap();
    let is_near = found.iter().zip(expected).all(|(&a, b)| (f64::from(a) - b).abs() < 1e-4);
    assert!(is_near && found.len() == expected.len(), "{found:?} is not {expected:?}");
}

/// `start` plus the gradient of `sum(formula(at) * grad_y)`.
fn gradient(formula: impl Fn(&[f64]) -> Vec<f64>, at: &[f64], dy: &[f64], start: f64) -> Vec<f64> {
    let loss = |index: usize, step: f64| {
        let mut moved = at.to_vec();
        moved[index] += step;
        formula(&moved).iter().zip(dy).map(|(y, dy)| y * dy).sum::<f64>()
    };
    (0..at.len()).map(|index| start + (loss(index, 1e-5) - loss(index, -1e-5)) / 2e-5).collect()
}

/// With an epsilon of 0.25, a zero-centered weight and a bias of 3.
fn normalized(kind: NormKind, x: &[f64], weight: &[f64]) -> Vec<f64> {
    let mean = if kind == NormKind::Layer { x.iter().sum::<f64>() / 4.0 } else { 0.0 };
    let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / 4.0;
    let each = |(x, w)| (x - mean) / (variance + 0.25).sqrt() * (1.0 + w) + 3.0;
    x.iter().copied().zip(weight.iter().copied()).map::<f64, _>(each).collect()
}

#[test]
fn a_norm_gives_its_result_and_gradients() -> Result<()> {
    let stream = &mut stream();
    let (total, w, dy) = ([2.0, -1.0, 7.0, 3.0], [0.5, -2.0, 1.0, 0.0], [1.0, -1.0, 2.0, 0.5]);
    let [x, residual, weight, bias, grad_y] =
        [[1.0, -2.0, 5.0, 0.0], [1.0, 1.0, 2.0, 3.0], w, [3.0; 4], dy].map(|it| row(stream, &it));
    for kind in [NormKind::Rms, NormKind::Layer] {
        let norm = Norm::new(kind, 0.25).weight(&weight).bias(&bias).zero_centered(true);
        let [mut sum, mut y, mut dx, mut dw, mut db] = [(); 5].map(|()| row(stream, &[9.0; 4]));
        stream.add_norm(norm, &x, Some(&residual), Some(&mut sum), (&mut y).into())?;
        assert_near(stream, &sum, &total);
        assert_near(stream, &y, &normalized(kind, &total, &w));

        let gradients = NormGradients::new(&mut dx).weight(&mut dw).bias(&mut db).accumulate(true);
        stream.norm_backward(norm, &grad_y, &sum, Some(&bias), gradients)?;
        assert_near(stream, &dx, &gradient(|x| normalized(kind, x, &w), &total, &dy, 3.0));
        assert_near(stream, &dw, &gradient(|w| normalized(kind, &total, w), &w, &dy, 9.0));
        assert_holds(stream, &db, &[10.0, 8.0, 11.0, 9.5]);

        let refused = stream.norm(Norm::new(kind, 0.0), &x, (&mut y).into());
        assert_fails(refused, ErrorKind::Invalid, "epsilon is 0");
        let mut foreign = zeros(&mut crate::support::stream(), F32, [1, 4]);
        assert_fails(stream.norm(norm, &x, (&mut foreign).into()), ErrorKind::NotOwner, "y");
    }
    Ok(())
}

/// With a clamp of 10.
fn swiglu(x: &[f64], up: &[f64]) -> Vec<f64> {
    let gates = x.iter().map(|x| x.min(10.0));
    gates.zip(up).map(|(x, up)| x / (1.0 + (-x).exp()) * up.clamp(-10.0, 10.0)).collect()
}

#[test]
fn an_activation_gives_its_result_and_gradients() -> Result<()> {
    let stream = &mut stream();
    let (gates, ups, dy) = ([50.0, -1.0, 0.5], [-50.0, 2.0, 3.0], [1.0, -2.0, 4.0]);
    let [x, up, grad_y] = [gates, ups, dy].map(|it| row(stream, &it));
    let [mut y, mut dx, mut dup, mut again] = [(); 4].map(|()| row(stream, &[9.0; 3]));
    let silu = Activation::new(ActivationKind::Silu).clamp(10.0);
    let both = row(stream, &[gates, ups].concat());
    stream.activation(silu.packed(true), &both, None, (&mut y).into())?;
    assert_near(stream, &y, &swiglu(&gates, &ups));

    let gradients = ActivationGradients::new(&mut dx).up(&mut dup).y(&mut again);
    stream.activation_backward(silu, &grad_y, &x, Some(&up), gradients)?;
    assert_near(stream, &dx, &gradient(|x| swiglu(x, &ups), &gates, &dy, 0.0));
    assert_near(stream, &dup, &gradient(|up| swiglu(&gates, up), &ups, &dy, 0.0));
    assert_near(stream, &again, &swiglu(&gates, &ups));

    let relu = Activation::new(ActivationKind::Relu);
    stream.activation_backward(relu, &up, &x, None, ActivationGradients::new(&mut dx))?;
    assert_holds(stream, &dx, &[-50.0, 0.0, 3.0]);
    Ok(())
}

#[test]
fn a_layer_takes_fused_fp8_outputs() -> Result<()> {
    let stream = &mut stream();
    let (scaler, x) = (exact_scaler(stream), floats(stream, [2, 2], &[1.0, 2.0, -3.0, 4.0]));
    let [mut q, mut q_t] = [(); 2].map(|()| zeros(stream, E4M3Fn, [2, 2]));
    let fused = Output::new().scaler(&scaler).quantized(&mut q).transposed(&mut q_t);
    stream.activation(Activation::new(ActivationKind::Relu), &x, None, fused)?;
    let [mut y, mut dw] = [(); 2].map(|()| zeros(stream, F32, [2, 2]));
    stream.forward(Linear::default(), &q, &q, None, &mut y, None)?;
    assert_holds(stream, &y, &[5.0, 8.0, 8.0, 16.0]);

    let saved = Saved::new(Some(q_t.rows(..)?), Some(q_t.rows(..)?));
    let gradients = Gradients::new().x(&mut y).accumulate_x(true).weight(&mut dw);
    stream.backward(Linear::default(), &q, &saved, gradients.grad_y_transposed(&q_t))?;
    assert_holds(stream, &y, &[6.0, 18.0, 8.0, 32.0]);
    assert_holds(stream, &dw, &[1.0, 2.0, 2.0, 20.0]);
    Ok(())
}

#[test]
fn a_copy_casts() -> Result<()> {
    let stream = &mut stream();
    let (x, mut narrow) = (row(stream, &[257.0, -259.0]), zeros(stream, Bf16, [1, 2]));
    stream.copy(&x, &mut narrow)?;
    assert_eq!(stream.download::<bf16>(&narrow)?, [256.0, -260.0].map(bf16::from_f32));
    Ok(())
}
