//! Stacks, grouped operations and the experts layer, on sums small enough to do by hand.

use crate::support::*;

fn stack(stream: &mut Stream, shape: [usize; 3], values: &[f32]) -> Tensor {
    Tensor::from_stack(stream, shape, values).unwrap()
}

#[track_caller]
fn assert_near(stream: &mut Stream, tensor: &Tensor, expected: &[f32]) {
    let found = stream.download::<f32>(tensor).unwrap();
    let near = found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-3 * b.abs());
    assert!(near && found.len() == expected.len(), "{found:?}");
}

/// Ends, counts, x, the weight and grad_y, for groups of two rows, none and two, and an unused row.
fn grouped(stream: &mut Stream) -> [Tensor; 5] {
    [
        Tensor::from_integers(stream, [1, 3], &[2, 2, 5]).unwrap(),
        Tensor::from_integers(stream, [1, 3], &[2, 0, 2]).unwrap(),
        floats(stream, [5, 2], &[1.0, 2.0, 4.0, 0.0, -1.0, 2.0, 2.0, 2.0, 64.0, 64.0]),
        stack(stream, [3, 1, 2], &[1.0, 2.0, 4.0, 4.0, 2.0, -1.0]),
        floats(stream, [5, 1], &[1.0, 2.0, -1.0, 4.0, 4.0]),
    ]
}

const GRAD_WEIGHT: [f32; 6] = [9.0, 2.0, 0.0, 0.0, 9.0, 6.0];

#[test]
fn a_stack_has_views_and_strides() -> Result<()> {
    let mut stream = stream();
    let mut whole = stack(&mut stream, [3, 1, 2], &X);
    assert_holds(&mut stream, &whole.matrices(1..)?, &X[2..]);
    assert_fails(whole.matrices(2..4), ErrorKind::Invalid, "3 matrices");
    assert_fails(stream.upload(&mut whole, &X[..2]), ErrorKind::Invalid, "3x1x2 of F32");

    let desc = whole.desc().matrices(2).matrix_stride(2 * whole.desc().matrix_stride);
    // SAFETY: these are matrices 0 and 2 of `whole`, which outlives their use on the same stream.
    let every_other = unsafe { Tensor::from_raw(&stream, desc, whole.address(), 0) }?;
    assert_holds(&mut stream, &every_other, &[1.0, 2.0, -1.0, 2.0]);

    let like = whole.desc().layout(Layout::RowMajor);
    let zeros = Tensor::zeros(&mut stream, like)?;
    assert_holds(&mut stream, &zeros, &[0.0; 6]);
    assert_fails(Tensor::zeros(&mut stream, like.matrices(0)), ErrorKind::Invalid, "matrices is 0");

    let desc = TensorDesc::new(E4M3Fn, [1, 2]).block(Block::Row).matrices(2);
    let coded = Tensor::from_codes(&mut stream, desc, &[0x38; 4], &[2.0, 3.0])?;
    stream.dequantize(&coded, &mut whole.matrices(..2)?)?;
    assert_holds(&mut stream, &whole, &[2.0, 2.0, 3.0, 3.0, -1.0, 2.0]);
    let placeholder = Tensor::placeholder(stream.context(), desc)?;
    assert_eq!(placeholder.desc().alignment(0), coded.desc());
    Plan::new(stream.context())?.download(&placeholder)
}

#[test]
fn integers_travel_apart_from_bytes() -> Result<()> {
    let mut stream = stream();
    let mut ids = Tensor::from_integers(&mut stream, [1, 2], &[-1i64, 1 << 40])?;
    assert_eq!(stream.download_integers::<i64>(&ids)?, [-1, 1 << 40]);
    assert_fails(stream.upload_integers(&mut ids, &[1, 2]), ErrorKind::Invalid, "1x2 of I64");
    assert_eq!(Tensor::from_slice(&mut stream, [1, 2], &[1, 2])?.dtype(), U8);
    Ok(())
}

#[test]
fn matmul_takes_stacks_ragged_rows_and_ragged_k() -> Result<()> {
    let mut stream = stream();
    let [ends, counts, x, weight, grad_y] = grouped(&mut stream);
    let scaler = exact_scaler(&stream);
    for block in [Block::Tensor, Block::Row, Block::Tile1x128] {
        let fp8 = |shape| TensorDesc::new(E4M3Fn, shape).block(block);
        let mut w = Tensor::zeros(&mut stream, fp8([1, 2]).matrices(3))?;
        stream.quantize(&scaler, &weight, &mut w)?;
        let (w_t, mut squares) = (w.transposed()?, stack(&mut stream, [3, 1, 1], &[0.0; 3]));
        stream.matmul(&w, &w_t, &mut squares)?;
        assert_holds(&mut stream, &squares, &[5.0, 32.0, 5.0]);

        let mut quantized = |x: &Tensor| -> Result<_> {
            let mut rows = Tensor::zeros(&mut stream, fp8(x.shape()))?;
            let mut padded = Tensor::zeros(&mut stream, rows.desc().padded_transpose(3))?;
            let options = QuantizeOptions::new().ends(&ends).counts(&counts);
            stream.quantize_with(&scaler, x, options.out(&mut rows).out_transposed(&mut padded))?;
            Ok((rows, padded))
        };
        let ((q, x_t), (_, grad_y_t)) = (quantized(&x)?, quantized(&grad_y)?);

        let options = MatmulOptions::new().ends(&ends).counts(&counts).expected_rows(4);
        let mut y = floats(&mut stream, [5, 1], &[7.0; 5]);
        for (keep, last) in [(true, 7.0), (false, 0.0)] {
            stream.matmul_with(&q, &w_t, &mut y, options.keep_unused_rows(keep))?;
            assert_holds(&mut stream, &y, &[5.0, 4.0, -4.0, 2.0, last]);
        }
        let mut dw = stack(&mut stream, [3, 1, 2], &[7.0; 6]);
        stream.matmul_with(&grad_y_t, &x_t.transposed()?, &mut dw, options.ragged_k(5))?;
        assert_holds(&mut stream, &dw, &GRAD_WEIGHT);
    }
    Ok(())
}

#[test]
fn a_grouped_layer_gives_its_three_products() -> Result<()> {
    let mut stream = stream();
    let [ends, counts, x, weight, grad_y] = grouped(&mut stream);
    let bias = floats(&mut stream, [3, 1], &[10.0, 20.0, 30.0]);
    for recipe in [Recipe::Tensor, Recipe::Row, Recipe::Block] {
        let layer = Linear::new(recipe).ends(&ends).counts(&counts).expected_rows(4);
        let mut saved = Saved::new(
            Some(Tensor::zeros(&mut stream, layer.saved_input(&x, &weight)?)?),
            Some(Tensor::zeros(&mut stream, layer.saved_weight(&x, &weight)?)?),
        );
        let [mut y, mut dx, mut db] =
            [[5, 1], [5, 2], [3, 1]].map(|shape| zeros(&mut stream, F32, shape));
        stream.forward(layer, &x, &weight, Some(&bias), &mut y, Some(&mut saved))?;
        assert_near(&mut stream, &y, &[15.0, 14.0, 26.0, 32.0, 0.0]);

        let mut dw = stack(&mut stream, [3, 1, 2], &[7.0; 6]);
        let gradients = Gradients::new().x(&mut dx).weight(&mut dw).bias(&mut db);
        stream.backward(layer, &grad_y, &saved, gradients)?;
        assert_near(&mut stream, &dx, &[1.0, 2.0, 2.0, 4.0, -2.0, 1.0, 8.0, -4.0, 0.0, 0.0]);
        assert_near(&mut stream, &dw, &GRAD_WEIGHT);
        assert_near(&mut stream, &db, &[3.0, 0.0, 3.0]);
    }
    Ok(())
}

#[test]
fn a_graph_follows_new_offsets_while_its_stream_owns_them() -> Result<()> {
    let (mut stream, mut other) = (stream(), stream());
    let [mut ends, _, x, weight, _] = grouped(&mut stream);
    let mut y = zeros(&mut stream, F32, [5, 1]);
    stream.set_workspace(1 << 20)?;
    let graph = stream.record_graph(|graph| {
        graph.forward(Linear::new(Recipe::Row).ends(&ends), &x, &weight, None, &mut y, None)
    })?;
    stream.upload_integers(&mut ends, &[-9, 4, i32::MAX])?;
    stream.launch(&graph)?;
    assert_near(&mut stream, &y, &[12.0, 16.0, 4.0, 16.0, 64.0]);

    let ends = other.receive(stream.send(ends)?)?;
    assert_fails(stream.launch(&graph), ErrorKind::NotOwner, "belongs to another stream");
    let eager = stream.forward(Linear::default().ends(&ends), &x, &weight, None, &mut y, None);
    assert_fails(eager, ErrorKind::NotOwner, "ends belongs to another stream");
    Ok(())
}

/// Each scale covers one number, so FP8 rounds nothing. Expert 1 meets the clamp.
#[test]
fn experts_give_their_result_and_gradients() -> Result<()> {
    let mut stream = stream();
    let [up, down, mut dup, mut ddown] = [[4.0, 3.0, 8.0], [5.0, 6.0, 7.0], [1.0; 3], [1.0; 3]]
        .map(|values| stack(&mut stream, [3, 1, 1], &values));
    let [up_bias, down_bias, mut dup_bias, mut ddown_bias] =
        [[1.0, 1.0, 2.0], [10.0, 20.0, 30.0], [1.0; 3], [1.0; 3]]
            .map(|values| floats(&mut stream, [3, 1], &values));
    let [x, grad_y, mut y, mut dx] = [[0.5, 2.0], [1.0, 2.0], [0.0; 2], [0.0; 2]]
        .map(|values| floats(&mut stream, [2, 1], &values));
    let [weights, mut dweights] =
        [[0.5, 2.0, 3.0, 9.0], [0.0; 4]].map(|values| floats(&mut stream, [2, 2], &values));
    let ids = Tensor::from_integers(&mut stream, [2, 2], &[2i64, 0, 1, -1])?;
    let routing = Routing { ids: &ids, weights: &weights };
    let layer = Experts::new(Recipe::Row, &up, &down)
        .up_bias(&up_bias)
        .down_bias(&down_bias)
        .activation(ActivationKind::Relu)
        .clamp(6.5)
        .expected_rows(3);

    let mut saved = Tensor::zeros(&mut stream, layer.saved(&x, routing))?;
    stream.experts(layer, &x, routing, &mut y, Some(&mut saved))?;
    assert_near(&mut stream, &y, &[86.0, 177.0]);

    let gradients = ExpertsGradients::new()
        .x(&mut dx)
        .weights(&mut dweights)
        .up(&mut dup)
        .down(&mut ddown)
        .up_bias(&mut dup_bias)
        .down_bias(&mut ddown_bias)
        .accumulate(true);
    stream.experts_backward(layer, &grad_y, &x, routing, &saved, gradients)?;
    assert_near(&mut stream, &dx, &[68.0, 0.0]);
    assert_near(&mut stream, &dweights, &[72.0, 25.0, 118.0, 0.0]);
    assert_near(&mut stream, &dup, &[6.0, 1.0, 2.75]);
    assert_near(&mut stream, &ddown, &[7.0, 40.0, 4.0]);
    assert_near(&mut stream, &dup_bias, &[11.0, 1.0, 4.5]);
    assert_near(&mut stream, &ddown_bias, &[3.0, 7.0, 1.5]);

    stream.share(&dup)?;
    let mut view = dup.matrices(..)?;
    let gradients = ExpertsGradients::new().up(&mut view);
    let shared = stream.experts_backward(layer, &grad_y, &x, routing, &saved, gradients);
    assert_fails(shared, ErrorKind::NotOwner, "grad_up has been shared");
    Ok(())
}
