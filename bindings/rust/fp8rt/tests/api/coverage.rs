use std::fs;
use std::path::Path;

#[test]
fn the_crate_calls_every_function_of_the_abi() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = fs::read_dir(folder.join("src")).unwrap();
    let source: String =
        files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let bindings = fs::read_to_string(folder.join("../fp8rt-sys/src/bindings.rs")).unwrap();

    let functions: Vec<_> =
        bindings.split("pub fn ").skip(1).flat_map(|rest| rest.split('(').next()).collect();
    assert!(functions.contains(&"fp8rt_matmul"));
    let is_used =
        |name| ["(", ","].iter().any(|next| source.contains(&format!("sys::{name}{next}")));
    let missing: Vec<_> = functions.into_iter().filter(|&name| !is_used(name)).collect();
    assert!(missing.is_empty(), "{missing:?}");
}
