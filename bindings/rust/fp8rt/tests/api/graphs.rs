use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::support::*;

#[test]
fn a_graph_runs_only_when_launched_and_keeps_what_was_dropped() -> Result<()> {
    let mut stream = stream();
    let (scaler, mut q) = (exact_scaler(&stream), zeros(&mut stream, E4M3Fn, [2, 3]));
    let (mut x, mut y) = (floats(&mut stream, [2, 3], &X), zeros(&mut stream, F32, [2, 2]));
    stream.set_workspace(1 << 20)?;
    let graph = stream.record_graph(|graph| {
        graph.quantize(&scaler, &x, &mut q)?;
        graph.matmul(&q, &q.transposed()?, &mut y)
    })?;
    assert_holds(&mut stream, &y, &[0.0; 4]);
    drop((scaler, q));
    stream.set_workspace(0)?;

    for factor in [1.0, 2.0] {
        stream.upload(&mut x, &X.map(|value| value * factor))?;
        stream.launch(&graph)?;
        assert_holds(&mut stream, &y, &X_TIMES_ITS_TRANSPOSE.map(|sum| sum * factor * factor));
    }
    Ok(())
}

#[test]
fn each_launch_checks_the_owners() -> Result<()> {
    let (mut stream, mut other) = (stream(), stream());
    let [a, mut b, mut c] = [(); 3].map(|()| floats(&mut stream, [2, 3], &X));
    let graph = stream.record_graph(|graph| {
        graph.copy(&b, &mut c)?;
        graph.copy(&a, &mut b)?;
        graph.copy(&b, &mut c)
    })?;
    assert_fails(other.launch(&graph), ErrorKind::NotOwner, "another stream recorded");

    let c = other.receive(stream.send(c)?)?;
    assert_fails(stream.launch(&graph), ErrorKind::NotOwner, "belongs to another stream");
    stream.receive(other.send(c)?)?;
    stream.share(&a)?;
    stream.launch(&graph)?;
    stream.share(&b)?;
    assert_fails(stream.launch(&graph), ErrorKind::NotOwner, "can only be read");
    Ok(())
}

#[test]
fn an_error_or_a_panic_abandons_the_recording() {
    let (mut stream, mut other) = (stream(), stream());
    let (x, mut stranger) = (floats(&mut stream, [2, 3], &X), zeros(&mut other, F32, [2, 3]));
    let refused = stream.record_graph(|graph| graph.copy(&x, &mut stranger));
    assert_fails(refused, ErrorKind::NotOwner, "out belongs to another stream");
    assert_holds(&mut stream, &x, &X);

    let panicking = AssertUnwindSafe(|| stream.record_graph(|_| resume_unwind(Box::new(()))));
    assert!(catch_unwind(panicking).is_err());
    assert_holds(&mut stream, &x, &X);
}
