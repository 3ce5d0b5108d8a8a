use std::sync::mpsc;
use std::thread;

use crate::support::*;

const _: () = {
    const fn send<T: Send>() {}
    const fn send_and_sync<T: Send + Sync>() {}
    send::<Plan>();
    send_and_sync::<(Context, ContextBuilder, Stream, Tensor, Scaler, Group, Event, Graph)>();
    send_and_sync::<(Parcel<Tensor>, Recording<'_>, Linear<'_>, Saved, Error)>();
};

#[test]
fn many_threads_read_one_weight_and_get_their_own_errors() -> Result<()> {
    let mut loader = stream();
    let weight = quantized_x(&mut loader);
    loader.share(&weight)?;
    let serve = |id: usize| -> Result<()> {
        let mut stream = stream();
        let (mut y, mut misfit) =
            (zeros(&mut stream, F32, [2, 2]), zeros(&mut stream, F32, [id, 9]));
        let (b, accumulate) = (weight.transposed()?, MatmulOptions::new().accumulate(true));
        for _ in 0..100 {
            stream.matmul_with(&weight, &b, &mut y, accumulate)?;
            assert_fails(
                stream.matmul(&weight, &b, &mut misfit),
                ErrorKind::Invalid,
                &format!("{id}x9"),
            );
        }
        assert_holds(&mut stream, &y, &X_TIMES_ITS_TRANSPOSE.map(|sum| 100.0 * sum));
        Ok(())
    };
    thread::scope(|scope| {
        for id in 1..=8 {
            scope.spawn(move || serve(id).unwrap());
        }
    });
    Ok(())
}

#[test]
fn work_stays_in_order_as_memory_goes_round_the_threads() -> Result<()> {
    const THREADS: usize = 4;
    const LAPS: usize = 25;
    let mut home = stream();
    let (q, y) = (quantized_x(&mut home), zeros(&mut home, F32, [2, 2]));
    home.share(&q)?;
    let q = &q;

    let y = thread::scope(|scope| -> Result<Tensor> {
        let (start, mut end) = mpsc::channel::<Parcel<Tensor>>();
        for _ in 0..THREADS {
            let (outbox, next) = mpsc::channel();
            let inbox = std::mem::replace(&mut end, next);
            scope.spawn(move || -> Result<()> {
                let (mut stream, add) = (stream(), MatmulOptions::new().accumulate(true));
                for parcel in inbox {
                    let mut y = stream.receive(parcel)?;
                    stream.matmul_with(q, &q.transposed()?, &mut y, add)?;
                    outbox.send(stream.send(y)?).unwrap();
                }
                Ok(())
            });
        }
        (0..LAPS).try_fold(y, |y, _| {
            start.send(home.send(y)?).unwrap();
            home.receive(end.recv().unwrap())
        })
    })?;
    assert_holds(&mut home, &y, &X_TIMES_ITS_TRANSPOSE.map(|sum| (THREADS * LAPS) as f32 * sum));
    Ok(())
}

#[test]
fn a_reader_sees_nothing_until_the_writer_has_finished_and_shared() -> Result<()> {
    let mut writer = stream();
    let (q, mut y) = (quantized_x(&mut writer), zeros(&mut writer, F32, [2, 2]));
    let view = y.rows(..)?;
    thread::scope(|scope| {
        let writing = scope.spawn(|| {
            for _ in 0..200 {
                writer.matmul_with(
                    &q,
                    &q.transposed()?,
                    &mut y,
                    MatmulOptions::new().accumulate(true),
                )?;
            }
            writer.share(&y)
        });
        let mut reader = stream();
        let first_sight = loop {
            let is_last_chance = writing.is_finished();
            match reader.download::<f32>(&view) {
                Err(_) if !is_last_chance => thread::yield_now(),
                outcome => break outcome?,
            }
        };
        assert_eq!(first_sight, X_TIMES_ITS_TRANSPOSE.map(|sum| 200.0 * sum));
        writing.join().unwrap()
    })
}

#[test]
fn operands_may_be_dropped_elsewhere_while_their_work_is_queued() -> Result<()> {
    let mut stream = stream();
    let (q, mut y) = (quantized_x(&mut stream), zeros(&mut stream, F32, [2, 2]));
    for _ in 0..200 {
        stream.matmul_with(&q, &q.transposed()?, &mut y, MatmulOptions::new().accumulate(true))?;
    }
    thread::spawn(move || drop(q)).join().unwrap();
    let _reuses_the_memory = zeros(&mut stream, E4M3Fn, [2, 3]);
    assert_holds(&mut stream, &y, &X_TIMES_ITS_TRANSPOSE.map(|sum| 200.0 * sum));
    Ok(())
}
