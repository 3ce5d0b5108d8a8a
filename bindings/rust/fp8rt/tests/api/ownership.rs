//! Only a stream that may use some memory gets to.

use crate::support::*;

#[test]
fn every_operand_of_every_call_is_checked() -> Result<()> {
    type Attempt = fn(&mut Stream, [&mut Tensor; 4], &Scaler) -> Result<()>;
    // Each with how many of the tensors it reads, how many more it writes, and if it takes the
    // scaler.
    let attempts: &[(usize, usize, bool, Attempt)] = &[
        (0, 1, false, |s, [a, ..], _| s.upload(a, &[0f32])),
        (1, 0, false, |s, [a, ..], _| s.download_into(a, &mut [0f32])),
        (1, 1, false, |s, [a, b, ..], _| s.copy(a, b)),
        (1, 1, false, |s, [a, b, ..], _| s.dequantize(a, b)),
        (1, 1, false, |s, [a, b, ..], _| s.amax(a, Block::Row, b)),
        (1, 2, true, |s, [a, b, c, _], scaler| {
            s.quantize_with(scaler, a, QuantizeOptions::new().out(b).out_transposed(c))
        }),
        (3, 0, true, |s, [a, b, c, _], scaler| {
            s.quantize_with(scaler, a, QuantizeOptions::new().amax(b).amax_transposed(c))
        }),
        (3, 1, true, |s, [a, b, c, d], scaler| {
            s.matmul_with(a, b, d, MatmulOptions::new().bias(c).out_scaler(scaler))
        }),
        (3, 1, true, |s, [a, b, c, d], scaler| {
            s.forward(Linear::default().input_scaler(scaler), a, b, Some(c), d, None)
        }),
        (1, 3, true, |s, [a, b, c, d], scaler| {
            let mut saved = Saved::new(Some(c.rows(..)?), Some(d.rows(..)?));
            s.forward(Linear::default().weight_scaler(scaler), a, a, None, b, Some(&mut saved))
        }),
        (3, 0, true, |s, [a, b, c, _], scaler| {
            let saved = Saved::new(Some(b.rows(..)?), Some(c.rows(..)?));
            s.backward(Linear::default().gradient_scaler(scaler), a, &saved, Gradients::new())
        }),
        (1, 3, false, |s, [a, b, c, d], _| {
            s.backward(
                Linear::default(),
                a,
                &Saved::default(),
                Gradients::new().x(b).weight(c).bias(d),
            )
        }),
        (1, 0, true, |s, [a, ..], scaler| s.update(scaler, Some(a))),
        (1, 0, true, |s, [a, ..], scaler| {
            s.update_group(&Group::new(s.context(), [scaler])?, Some(a))
        }),
        (0, 1, true, |s, [a, ..], scaler| s.gather(&Group::new(s.context(), [scaler])?, a)),
        (0, 0, true, |s, _, scaler| s.freeze(scaler, true)),
        (0, 0, true, |s, _, scaler| s.reset(scaler)),
        (0, 0, true, |s, _, scaler| s.initialize(scaler)),
        (0, 0, true, |s, _, scaler| s.save(scaler).map(drop)),
        (0, 0, true, |s, _, scaler| s.state_of(scaler).map(drop)),
    ];
    let mut stream = cpu_stream();
    let mut other = Stream::new(stream.context())?;
    let (scaler, mut strange_scaler) = (delayed_scaler(&stream), delayed_scaler(&other));
    let refused = |outcome: Result<()>| outcome.is_err_and(|e| e.kind() == ErrorKind::NotOwner);

    for (index, &(reads, writes, takes_scaler, attempt)) in attempts.iter().enumerate() {
        let mut tensors = [(); 4].map(|()| zeros(&mut stream, F32, [1, 1]));
        assert_eq!(
            refused(attempt(&mut stream, tensors.each_mut(), &strange_scaler)),
            takes_scaler
        );
        for place in 0..reads + writes {
            let own = std::mem::replace(&mut tensors[place], zeros(&mut other, F32, [1, 1]));
            assert!(refused(attempt(&mut stream, tensors.each_mut(), &scaler)), "{index}: {place}");
            other.share(&tensors[place])?;
            let outcome = attempt(&mut stream, tensors.each_mut(), &scaler);
            assert_eq!(refused(outcome), place >= reads, "{index}: {place}, shared");
            tensors[place] = own;
        }
    }
    assert!(refused(stream.restore(&mut strange_scaler, &[])));
    Ok(())
}

#[test]
fn views_follow_their_source() -> Result<()> {
    let (mut stream, mut other) = (stream(), stream());
    let q = quantized_x(&mut stream);
    let views = [q.transposed()?, q.rows(..1)?, q.scales()?];
    assert_fails(other.share(&views[0]), ErrorKind::NotOwner, "another stream");
    assert_fails(other.send(q.rows(..)?), ErrorKind::NotOwner, "another stream");

    let q = other.receive(stream.send(q)?)?;
    for view in &views {
        assert_fails(stream.share(view), ErrorKind::NotOwner, "another stream");
    }
    other.share(&views[1])?;
    assert!(q.is_shared() && views.iter().all(Tensor::is_shared));
    assert_fails(other.send(q), ErrorKind::NotOwner, "can only be read");
    Ok(())
}

#[test]
fn a_forgotten_parcel_or_a_dropped_stream_strands_its_memory() -> Result<()> {
    let mut sender = stream();
    let (sent, kept) = (zeros(&mut sender, F32, [1, 1]), zeros(&mut sender, F32, [1, 1]));
    std::mem::forget(sender.send(sent.rows(..)?)?);
    assert_fails(sender.download::<f32>(&sent), ErrorKind::NotOwner, "no stream has received it");
    drop(sender);
    assert_fails(stream().download::<f32>(&kept), ErrorKind::NotOwner, "another stream");
    Ok(())
}

#[test]
fn placeholders_and_other_contexts_are_refused() -> Result<()> {
    let (mut stream, mut foreign) = (stream(), cpu_stream());
    let placeholder = Tensor::placeholder(stream.context(), TensorDesc::new(F32, [1, 1]))?;
    assert_fails(stream.download::<f32>(&placeholder), ErrorKind::NotOwner, "placeholder");

    let shared = zeros(&mut stream, F32, [1, 1]);
    stream.share(&shared)?;
    let parcel = stream.send(delayed_scaler(&stream))?;
    let (mut event, group) = (Event::new(stream.context())?, Group::new(stream.context(), [])?);
    for outcome in [
        foreign.download::<f32>(&shared).map(drop),
        foreign.receive(parcel).map(drop),
        foreign.record_event(&mut event),
        foreign.wait_for(&event),
        foreign.update_group(&group, None),
    ] {
        assert_fails(outcome, ErrorKind::Invalid, "another context than the stream");
    }
    Ok(())
}
