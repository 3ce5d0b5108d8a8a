//! Finds the C library or builds it, and links it.

mod source;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

type Result<T> = std::result::Result<T, String>;

const ARCHIVE: &str = "libfp8rt.a";
const SHARED: &str = "libfp8rt.so";

fn main() -> ExitCode {
    match find_and_link() {
        Ok(()) => ExitCode::SUCCESS,
        Err(cause) => {
            eprintln!("fp8rt-sys: {cause}");
            ExitCode::FAILURE
        }
    }
}

fn find_and_link() -> Result<()> {
    // The archive comes first, since a program that holds it runs with no search path.
    let wanted: &[&str] = match variable("FP8RT_LINK").as_deref() {
        None => &[ARCHIVE, SHARED],
        Some("static") => &[ARCHIVE],
        Some("shared") => &[SHARED],
        Some(other) => {
            return Err(format!("FP8RT_LINK is {other:?}, not \"static\" or \"shared\""));
        }
    };
    let library = match variable("FP8RT_LIB_DIR").map(PathBuf::from) {
        Some(folder) if folder.is_relative() => {
            return Err(format!("FP8RT_LIB_DIR is {folder:?}, but must be an absolute path"));
        }
        Some(folder) => installed("FP8RT_LIB_DIR", &folder, wanted)?,
        None => match ask_pkg_config() {
            Some(folder) => installed("pkg-config", &folder, wanted)?,
            None => source::build(wanted[0])?,
        },
    };
    link(&library);
    Ok(())
}

fn variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn ask_pkg_config() -> Option<PathBuf> {
    let package = pkg_config::Config::new()
        .range_version(env!("CARGO_PKG_VERSION").."2")
        .cargo_metadata(false)
        .probe("fp8rt")
        .ok()?;
    package.link_paths.into_iter().next()
}

fn installed(finder: &str, folder: &Path, wanted: &[&str]) -> Result<PathBuf> {
    let library = wanted.iter().map(|name| folder.join(name)).find(|path| path.exists());
    let library = library.ok_or_else(|| {
        format!("{finder} names {}, which holds no {}", folder.display(), wanted.join(" or "))
    })?;
    println!("cargo::rerun-if-changed={}", library.display());
    Ok(library)
}

fn link(library: &Path) {
    let folder = library.parent().expect("a file has a folder").display();
    println!("cargo::rustc-link-search=native={folder}");
    // As DEP_FP8RT_LIB_DIR. Only the program's own build script can give it a run path.
    println!("cargo::metadata=lib_dir={folder}");
    if library.ends_with(ARCHIVE) {
        let runtime = variable("CXXSTDLIB").unwrap_or_else(|| "stdc++".into());
        println!("cargo::rustc-link-lib=static=fp8rt");
        println!("cargo::rustc-link-lib=dylib={runtime}");
    } else {
        println!("cargo::rustc-link-lib=dylib=fp8rt");
    }
}
