use std::sync::{Arc, Mutex};

use crate::support::*;

#[test]
#[ignore = "needs NVRTC"]
fn a_compile_is_logged_and_cached_whatever_the_logger_does() -> Result<()> {
    let folder = TemporaryFolder::new("cache");
    let heard = Arc::new(Mutex::new(Vec::new()));
    let record = Arc::clone(&heard);
    let log = move |level, text: &str| {
        record.lock().unwrap().push((level, text.to_owned(), Context::new()));
        std::panic::resume_unwind(Box::new("a panic that must not reach C++"));
    };
    let context = Context::builder()
        .offline("sm_90")
        .cache_dir(&folder.0)
        .log(LogLevel::Info, log)
        .build()?;

    let kernel = context.kernels(Space::Default)?.into_iter().min_by_key(String::len).unwrap();
    context.compile([&kernel])?;
    assert_eq!(context.info()?.kernels_compiled, 1);
    assert_fails(context.compile(["nonsense"]), ErrorKind::Invalid, "nonsense");
    let (level, text, reentry) = heard.lock().unwrap().pop().unwrap();
    assert!(level == LogLevel::Info && text.starts_with("compiled"), "{text}");
    assert_fails(reentry, ErrorKind::Invalid, "cannot call fp8rt");

    let folder = Some(folder.0.as_path());
    let [entry] = cache::entries(folder)?.try_into().unwrap();
    assert_eq!((entry.part, entry.contents, entry.damage), (cache::Part::Kernels, kernel, None));
    assert!(entry.target.starts_with("sm_90"));
    assert_eq!(entry.bytes, entry.path.metadata().unwrap().len());

    std::fs::write(entry.path, "torn").unwrap();
    cache::clear(folder, cache::Part::Tuning)?;
    assert!(cache::entries(folder)?[0].damage.is_some());
    cache::clear(folder, cache::Part::Kernels)?;
    assert_eq!(cache::entries(folder)?, []);
    Ok(())
}
