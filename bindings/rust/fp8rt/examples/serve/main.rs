//! Loads an FP8 layer from a safetensors file, and serves batches of changing size.
//!
//!     cargo run --release --example serve -- model.safetensors model.layers.0.mlp.down_proj
//!
//! Without arguments it writes a sample checkpoint, and serves that.

mod checkpoint;
mod reference;
mod sample;
mod server;

use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

use checkpoint::Layer;
use fp8rt::{Context, LogLevel, bf16};
use server::Server;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const MAX_BATCH: usize = 128;
const BATCHES: [usize; 7] = [1, 7, 64, 33, MAX_BATCH, 2, 100];

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let outcome = match arguments.as_slice() {
        [] => serve_sample(),
        [file, layer] => serve(Path::new(file), layer),
        _ => Err("give a safetensors file and the name of a layer in it, or nothing".into()),
    };
    if let Err(error) = outcome {
        eprintln!("serve: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn serve_sample() -> Result<()> {
    let file = env::temp_dir().join(format!("fp8rt-sample-{}.safetensors", std::process::id()));
    fs::write(&file, sample::checkpoint()?).map_err(|error| in_file(&file, error))?;
    let outcome = serve(&file, sample::LAYER);
    fs::remove_file(&file)?;
    outcome
}

fn serve(file: &Path, name: &str) -> Result<()> {
    let bytes = fs::read(file).map_err(|error| in_file(file, error))?;
    let layer = Layer::parse(&bytes, name).map_err(|error| in_file(file, error))?;
    let context =
        Context::builder().log(LogLevel::Warning, |_, text| eprintln!("{text}")).build()?;
    let mut server = Server::new(&context, &layer, MAX_BATCH)?;

    let prepared = context.info()?;
    let [n, k] = layer.shape;
    println!(
        "{name}: {n}x{k}, {:?} scales, on {} ({})",
        layer.block, prepared.device, prepared.name
    );

    let limit = if prepared.device == "cpu" { 1e-5 } else { 1e-3 };
    let reference = reference::Reference::new(&layer);
    let mut noise = sample::noise();
    for rows in BATCHES {
        let x: Vec<bf16> = noise.by_ref().take(rows * k).map(bf16::from_f32).collect();
        let error = reference.relative_error(&x, &server.answer(&x)?);
        println!("batch of {rows:3}: relative error {error:.1e}");
        if error.is_nan() || error > limit {
            return Err(format!("the answer is further than {limit:e} from the host's").into());
        }
    }

    let served = context.info()?;
    let kernels = |info: &fp8rt::ContextInfo| info.kernels_compiled + info.kernels_from_cache;
    match kernels(&served) - kernels(&prepared) {
        0 => println!("{} kernels prepared, and none loaded since", kernels(&prepared)),
        late => return Err(format!("{late} kernels were loaded after `prepare`").into()),
    }
    Ok(())
}

fn in_file(file: &Path, error: impl std::fmt::Display) -> String {
    format!("{}: {error}", file.display())
}
