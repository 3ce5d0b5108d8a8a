//! Checks the bindings against `fp8rt.h`, with each language's own compiler.
//!
//! The header gives the names. A Rust program made from them prints what rustc knows of each as an
//! assertion in C, which the C compiler must accept. So a name that the bindings lack fails too.

mod names;

use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use names::Names;

const CRATE: &str = env!("CARGO_MANIFEST_DIR");
const BINDINGS: &str = include_str!("../../src/bindings.rs");

#[test]
fn sizes_offsets_constants_and_signatures_match() {
    if let Err(complaints) = compare("faithful", BINDINGS) {
        panic!("the bindings differ from fp8rt.h; run regenerate.sh\n{complaints}");
    }
}

#[test]
fn each_kind_of_difference_is_noticed() {
    let edits = [
        ("FP8RT_E5M2: i32 = 17", "FP8RT_E5M2: i32 = 18", "value of FP8RT_E5M2"),
        ("pub message: [", "pub extra: u32, pub message: [", "size of fp8rt_error"),
        (
            "pub done: i64,\n    pub total",
            "pub total: i64, pub done",
            "offset of fp8rt_tune_progress.done",
        ),
        ("pub scale: f32", "pub scale: i32", "type of fp8rt_scaler_desc.scale"),
        ("first: i64", "first: u64", "type of fp8rt_tensor_view_rows"),
    ];
    let edited =
        edits.iter().fold(BINDINGS.to_owned(), |text, (old, new, _)| text.replace(old, new));
    let complaints = compare("edited", &edited).unwrap_err();
    for (_, _, complaint) in edits {
        assert!(complaints.contains(complaint), "no word of the {complaint} in:\n{complaints}");
    }
}

fn compare(label: &str, bindings: &str) -> Result<String, String> {
    let header = Path::new(CRATE).join("../../../include/fp8rt.h");
    let names = Names::parse(&run(tool("CC", "cc").arg("-E").arg(&header))?);
    assert_eq!(
        names.functions.len(),
        bindings.matches("pub fn ").count(),
        "the count of functions"
    );
    assert_eq!(names.constants.len(), bindings.matches("pub const ").count(), "and of constants");

    let probe = Path::new(env!("CARGO_TARGET_TMPDIR")).join(label);
    let (rust, c) = (probe.with_extension("rs"), probe.with_extension("c"));
    fs::write(&rust, probe_source(&names, bindings).unwrap()).unwrap();
    run(tool("RUSTC", "rustc").args(["--edition=2024", "-Awarnings", "-o"]).arg(&probe).arg(rust))?;
    fs::write(&c, run(&mut Command::new(probe))?).unwrap();
    run(tool("CC", "cc").args(["-std=c11", "-fsyntax-only", "-include"]).arg(header).arg(c))
}

fn probe_source(names: &Names, bindings: &str) -> Result<String, std::fmt::Error> {
    let mut source = format!("{bindings}{}fn main() {{\n", include_str!("probe.rs"));
    for (name, fields) in &names.structs {
        writeln!(source, "structure!({name}: {});", fields.join(" "))?;
    }
    for name in &names.aliases {
        writeln!(source, "same_type::<{name}>({name:?}, {name:?});")?;
    }
    for name in &names.constants {
        writeln!(source, "constant({name:?}, {name});")?;
    }
    for (name, arity) in &names.functions {
        let blanks = "_,".repeat(*arity);
        writeln!(
            source,
            "function({name:?}, || {name} as unsafe extern \"C\" fn({blanks}) -> _);"
        )?;
    }
    Ok(source + "}")
}

fn tool(variable: &str, default: &str) -> Command {
    Command::new(env::var_os(variable).unwrap_or(default.into()))
}

fn run(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}
