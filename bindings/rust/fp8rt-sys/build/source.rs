//! Builds the C library from the repository that holds this crate.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use crate::{ARCHIVE, Result, variable};

const CURE: &str = "install fp8rt where pkg-config finds it, or set FP8RT_LIB_DIR";
const INPUTS: [&str; 5] = ["CMakeLists.txt", "cmake", "include", "kernels_src", "src"];
const BUILD_TYPES: [&str; 5] = ["Release", "RelWithDebInfo", "MinSizeRel", "Debug", "None"];
const CMAKE_VARIABLES: [&str; 7] = [
    "CC",
    "CXX",
    "CXXFLAGS",
    "LDFLAGS",
    "CMAKE_CXX_COMPILER_LAUNCHER",
    "CMAKE_GENERATOR",
    "CMAKE_TOOLCHAIN_FILE",
];

/// Builds the library called `file`, and gives its path.
pub fn build(file: &str) -> Result<PathBuf> {
    let root = repository()?;
    for input in INPUTS {
        println!("cargo::rerun-if-changed={}", root.join(input).display());
    }
    if from_cargo("TARGET") != from_cargo("HOST") && variable("CXX").is_none() {
        variable("CMAKE_TOOLCHAIN_FILE")
            .ok_or(format!("cross-compiling needs CXX or CMAKE_TOOLCHAIN_FILE; or {CURE}"))?;
    }
    let folder = Path::new(&from_cargo("OUT_DIR")).join("build");
    let target = if file == ARCHIVE { "fp8rt_static" } else { "fp8rt" };
    let build_type = build_type()?;

    let mut configure = Command::new("cmake");
    configure
        .args([Path::new("-S"), root, Path::new("-B"), &folder])
        .args(["-DFP8RT_BUILD_EXAMPLES=OFF", "-DFP8RT_INSTALL=OFF"])
        .arg(format!("-DCMAKE_BUILD_TYPE={build_type}"))
        .arg(format!("-DCMAKE_CONFIGURATION_TYPES={build_type}"));
    // An expression keeps a generator of many configurations from adding a folder for each.
    for kind in ["ARCHIVE", "LIBRARY"] {
        configure.arg(format!("-DCMAKE_{kind}_OUTPUT_DIRECTORY=$<1:lib>"));
    }
    let settings = format!("{configure:?} {:?}", CMAKE_VARIABLES.map(variable));
    forget_other_settings(&folder, &settings)
        .map_err(|error| format!("{}: {error}", folder.display()))?;
    run(&mut configure)?;
    run(Command::new("cmake")
        .args([Path::new("--build"), &folder])
        .args(["--config", build_type, "--target", target])
        .args(["--parallel", &from_cargo("NUM_JOBS")]))?;
    Ok(folder.join("lib").join(file))
}

/// Optimized in every profile: few debug these kernels from Rust, and all wait for them.
fn build_type() -> Result<&'static str> {
    let Some(asked) = variable("FP8RT_BUILD_TYPE") else { return Ok("Release") };
    // CMake would take a misspelled type, and not optimize.
    BUILD_TYPES
        .into_iter()
        .find(|known| known.eq_ignore_ascii_case(&asked))
        .ok_or(format!("FP8RT_BUILD_TYPE is {asked:?}, but must be one of {BUILD_TYPES:?}"))
}

/// CMake reads the environment only for a new folder, and refuses one that has moved.
fn forget_other_settings(folder: &Path, settings: &str) -> io::Result<()> {
    let record = folder.join("settings");
    if folder.exists() && !fs::read_to_string(&record).is_ok_and(|old| old == settings) {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder)?;
    fs::write(record, settings)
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
    let cause = match command.stdout(io::stderr()).status() {
        Ok(status) if status.success() => return Ok(()),
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    Err(format!(
        "{command:?} failed: {cause}\n\
         Building the C library needs CMake 3.22 and a C++20 compiler; or {CURE}"
    ))
}
