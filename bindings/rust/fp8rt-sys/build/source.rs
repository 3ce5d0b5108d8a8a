//! Builds the C library from the repository that holds this crate.
//!
//! CMake reads the compiler, its launcher, the generator and the toolchain file from the
//! environment.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{ARCHIVE, Result};

const CURE: &str = "install fp8rt where pkg-config finds it, or set FP8RT_LIB_DIR";
const INPUTS: [&str; 5] = ["CMakeLists.txt", "cmake", "include", "kernels_src", "src"];

/// Builds the library called `file`, and gives its path.
pub fn build(file: &str) -> Result<PathBuf> {
    let root = repository()?;
    for input in INPUTS {
        println!("cargo::rerun-if-changed={}", root.join(input).display());
    }
    if from_cargo("TARGET") != from_cargo("HOST") && crate::variable("CXX").is_none() {
        crate::variable("CMAKE_TOOLCHAIN_FILE")
            .ok_or(format!("cross-compiling needs CXX or CMAKE_TOOLCHAIN_FILE; or {CURE}"))?;
    }
    let folder = Path::new(&from_cargo("OUT_DIR")).join("build");
    let target = if file == ARCHIVE { "fp8rt_static" } else { "fp8rt" };

    // Optimized in every profile: nobody debugs these kernels from Rust, and all wait for them.
    run(Command::new("cmake")
        .args(["-DCMAKE_BUILD_TYPE=Release", "-DFP8RT_BUILD_EXAMPLES=OFF", "-DFP8RT_INSTALL=OFF"])
        .args([Path::new("-S"), root, Path::new("-B"), &folder]))?;
    run(Command::new("cmake").args([Path::new("--build"), &folder]).args([
        "--target",
        target,
        "--parallel",
        &from_cargo("NUM_JOBS"),
    ]))?;
    Ok(folder.join(file))
}

fn repository() -> Result<&'static Path> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(3);
    root.filter(|root| root.join("include/fp8rt.h").exists())
        .ok_or(format!("this copy of the crate came without the C library's source; {CURE}"))
}

fn from_cargo(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("Cargo sets {name}"))
}

fn run(command: &mut Command) -> Result<()> {
    // Cargo would take what appears on stdout as instructions.
    let cause = match command.stdout(std::io::stderr()).status() {
        Ok(status) if status.success() => return Ok(()),
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    Err(format!(
        "{command:?} failed: {cause}\n\
         Building the C library needs CMake 3.22 and a C++20 compiler; or {CURE}"
    ))
}
