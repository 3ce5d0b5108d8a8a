//! Serves part of an FP8 checkpoint to batches of changing size, each as one graph.
//!
//!     cargo run --release --example serve -- model.safetensors model.layers.0
//!     cargo run --release --example serve -- model.safetensors model.layers.0.mlp.down_proj
//!
//! The name of a Llama-style decoder layer gives its whole MLP block, and that of a linear layer
//! gives that alone. A third argument is the norm's epsilon, by default 1e-6. Without arguments it
//! writes a sample checkpoint, and serves its block.

mod checkpoint;
mod model;
mod reference;
mod sample;
mod server;

use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

use checkpoint::Part;
use fp8rt::{Context, LogLevel, bf16};
use reference::Reference;
use server::Server;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const MAX_BATCH: usize = 128;
const BATCHES: [usize; 8] = [1, 7, 64, 33, MAX_BATCH, 2, 100, 7];
const EPSILON: f32 = 1e-6;

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let outcome = match arguments.as_slice() {
        [] => serve_sample(),
        [file, name] => serve(Path::new(file), name, EPSILON),
        [file, name, epsilon] => match epsilon.parse() {
            Ok(epsilon) => serve(Path::new(file), name, epsilon),
            Err(_) => Err(format!("epsilon is {epsilon:?}, but must be a number").into()),
        },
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
    let outcome = serve(&file, sample::BLOCK, EPSILON);
    fs::remove_file(&file)?;
    outcome
}

fn serve(file: &Path, name: &str, epsilon: f32) -> Result<()> {
    let bytes = fs::read(file).map_err(|error| in_file(file, error))?;
    let part = Part::parse(&bytes, name, epsilon).map_err(|error| in_file(file, error))?;
    let context =
        Context::builder().log(LogLevel::Warning, |_, text| eprintln!("{text}")).build()?;
    let mut server = Server::new(&context, &part, MAX_BATCH)?;

    let prepared = context.info()?;
    println!("{name}: {part}, on {} ({})", prepared.device, prepared.name);

    // Inside a block, a difference in the last bits tips some values to the next FP8 code.
    let [on_cpu, on_gpu] = if matches!(part, Part::Mlp(_)) { [1e-2, 3e-2] } else { [1e-5, 1e-3] };
    let limit = if prepared.device == "cpu" { on_cpu } else { on_gpu };
    let reference = Reference::new(&part);
    let mut noise = sample::noise();
    for rows in BATCHES {
        let x: Vec<bf16> = noise.by_ref().take(rows * part.width()).map(bf16::from_f32).collect();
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
