use crate::support::*;

#[test]
fn the_library_has_the_crates_version() {
    let (major, minor, patch) = version();
    assert_eq!(format!("{major}.{minor}.{patch}"), env!("CARGO_PKG_VERSION"));
}

#[test]
fn options_reach_the_library() -> Result<()> {
    let builder = Context::builder().device("cpu").cpu_threads(3);
    let info = builder.build()?.info()?;
    assert_eq!((info.device.as_str(), info.processors), ("cpu", 3));
    assert!(builder.describe_system()?.contains("3 threads"));

    let formats = Context::builder().offline("gfx942").build()?.native_formats()?;
    assert_eq!((formats.e4m3, formats.e5m2, formats.in_hardware), (E4M3Fnuz, E5M2Fnuz, true));
    Ok(())
}

#[test]
fn bad_options_are_named() {
    let builder = Context::builder;
    assert_fails(builder().device("abacus").build(), ErrorKind::Invalid, "device is \"abacus\"");
    assert_fails(builder().device("cpu\0").build(), ErrorKind::Invalid, "zero byte");
    assert_fails(builder().cpu_threads(usize::MAX).build(), ErrorKind::Invalid, "cpu_threads is");
    assert_fails(DType::try_from(99), ErrorKind::Unsupported, "99 is no DType");
}

#[test]
fn the_logger_lasts_as_long_as_the_last_child() -> Result<()> {
    let witness = std::sync::Arc::new(());
    let watcher = std::sync::Arc::downgrade(&witness);
    let log = move |_, _: &str| drop(witness.clone());
    let context = Context::builder().log(LogLevel::Warning, log).build()?;
    let view = zeros(&mut Stream::new(&context)?, F32, [2, 2]).transposed()?;
    drop(context);
    assert_eq!(watcher.strong_count(), 1);
    drop(view);
    assert_eq!(watcher.strong_count(), 0);
    Ok(())
}

#[test]
fn events_are_timed_once_recorded() -> Result<()> {
    let mut stream = stream();
    let (mut start, mut end) = (Event::new(stream.context())?, Event::new(stream.context())?);
    stream.record_event(&mut start)?;
    assert_fails(end.duration_since(&start), ErrorKind::Invalid, "end has no time");
    quantized_x(&mut stream);
    stream.record_event(&mut end)?;
    end.synchronize()?;
    assert!(end.duration_since(&start)? > start.duration_since(&end)?);
    Ok(())
}
