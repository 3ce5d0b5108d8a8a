use crate::support::*;

fn observe(stream: &mut Stream, scaler: &Scaler, amax: f32) -> Result<()> {
    let x = floats(stream, [1, 1], &[amax]);
    stream.quantize_with(scaler, &x, QuantizeOptions::new())
}

#[test]
fn descriptions_come_back() -> Result<()> {
    let stream = stream();
    let delayed = ScalerDesc::delayed(E5M2).history(3).margin(2).power_of_two(true);
    for desc in [
        delayed.algorithm(Algorithm::MostRecent),
        ScalerDesc::fixed(E4M3Fn, 0.5).overflow(Overflow::Nan),
    ] {
        assert_eq!(Scaler::new(&stream, desc)?.desc()?, desc);
    }
    let confused = ScalerDesc::dynamic(E5M2).history(3);
    assert_fails(Scaler::new(&stream, confused), ErrorKind::Invalid, "history is set");
    assert_fails(Scaler::load(&stream, &[]), ErrorKind::Invalid, "not an fp8rt scaler's state");
    Ok(())
}

#[test]
fn a_delayed_scaler_learns_freezes_forgets_and_is_restored() -> Result<()> {
    let mut stream = stream();
    let mut scaler = delayed_scaler(&stream);
    let fresh = stream.state_of(&scaler)?;
    assert_eq!(fresh.scale, None);

    observe(&mut stream, &scaler, 224.0)?;
    stream.update(&scaler, None)?;
    observe(&mut stream, &scaler, 3.0)?;
    stream.freeze(&scaler, true)?;
    let learned = stream.state_of(&scaler)?;
    assert_eq!((learned.scale, learned.pending, learned.frozen), (Some(0.5), 3.0, true));
    assert_eq!(learned.history, [224.0, 0.0]);
    let saved = stream.save(&scaler)?;

    stream.reset(&scaler)?;
    let reset = stream.state_of(&scaler)?;
    assert_eq!((reset.scale, reset.frozen), (None, true));
    stream.initialize(&scaler)?;
    assert_eq!(stream.state_of(&scaler)?, fresh);
    stream.restore(&mut scaler, &saved)?;
    assert_eq!(stream.state_of(&scaler)?, learned);
    Ok(())
}

#[test]
fn a_group_gathers_and_updates() -> Result<()> {
    let mut stream = stream();
    let scalers = [delayed_scaler(&stream), delayed_scaler(&stream)];
    let group = Group::new(stream.context(), &scalers)?;
    observe(&mut stream, &scalers[1], 5.0)?;
    let mut amaxes = zeros(&mut stream, F32, [1, 2]);
    stream.gather(&group, &mut amaxes)?;
    assert_holds(&mut stream, &amaxes, &[0.0, 5.0]);

    stream.upload(&mut amaxes, &[448.0f32, 896.0])?;
    stream.update_group(&group, Some(&amaxes))?;
    assert_eq!(stream.state_of(&scalers[1])?.scale, Some(2.0));
    assert_fails(Group::new(stream.context(), [&scalers[0]; 2]), ErrorKind::Invalid, "twice");
    Ok(())
}

#[test]
fn a_stale_scale_is_not_used() -> Result<()> {
    let mut stream = stream();
    let (scaler, amax) = (delayed_scaler(&stream), floats(&mut stream, [1, 1], &[448.0]));
    stream.update(&scaler, Some(&amax))?;
    let x = floats(&mut stream, [1, 1], &[8.0 * 448.0]);
    let mut q = zeros(&mut stream, E4M3Fn, [1, 1]);
    for _ in 0..=1024 {
        stream.quantize(&scaler, &x, &mut q)?;
    }
    assert_holds(&mut stream, &q.scales()?, &[8.0]);
    Ok(())
}
