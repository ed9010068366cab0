//! Writing a trained model for ONNX Runtime or PyTorch.

mod classifier;
mod language;
mod layers;
mod onnx;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::folder::{VECTORS, write_atomically};
use super::{AnyRecipe, Run, tensor_files};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::nn::Snapshot;
use layers::Layers;

/// Protobuf's limit.
const MOST_ONNX_BYTES: usize = i32::MAX as usize - (1 << 20);

/// What [`export`] writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum ExportFormat {
    /// An ONNX model
    Onnx,
    /// A PyTorch state dict in safetensors
    Torch,
}

/// A model in terms of standard layers.
struct Portable {
    /// A state dict.
    weights: Snapshot,
    /// How text becomes its inputs, and what its outputs mean.
    card: Value,
    build: Box<dyn FnOnce(&mut Layers)>,
}

/// Writes the best model of `run` to the new file `out`, and its vocabulary beside it, to `out` with `.json` added.
/// If `out` is a folder, the file is called `model.onnx` or `model.safetensors`. Returns both paths.
pub fn export(run: impl Into<PathBuf>, format: ExportFormat, out: &Path) -> Result<[PathBuf; 2]> {
    let is_folder = out.is_dir() || out.to_string_lossy().ends_with(std::path::is_separator);
    let usual_name = if format == ExportFormat::Onnx { "model.onnx" } else { "model.safetensors" };
    let model_path = if is_folder { out.join(usual_name) } else { out.into() };
    let paths = [model_path.clone(), model_path.with_added_extension("json")];
    if let Some(taken) = paths.iter().find(|path| path.exists()) {
        return Err(Error::Usage(format!("{} exists already; remove it, or choose another --out", taken.display())));
    }

    let (run, device) = (Run::open_any(run)?, Device::cpu()?);
    let Portable { weights, mut card, build } = match run.recipe() {
        AnyRecipe::Language(_) => language::portable(&run.clone().of_kind()?, &device)?,
        AnyRecipe::Classifier(_) | AnyRecipe::Bayes(_) => classifier::portable(&run, &device)?,
        AnyRecipe::Vectors(_) => {
            let file = run.path().join(VECTORS);
            return Err(Error::Usage(format!("word vectors need no export: gensim reads {} as it is", file.display())));
        }
    };
    if format == ExportFormat::Onnx
        && weights.values().map(|(_, values)| 4 * values.len()).sum::<usize>() > MOST_ONNX_BYTES
    {
        return Err(Error::Data("an ONNX file holds at most 2 GB of weights; use --to torch".into()));
    }
    card["recipe"] = json!(run.recipe());

    let folder = model_path.parent().unwrap_or(Path::new(""));
    std::fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
    write_atomically(&paths[1], |out| Ok(serde_json::to_writer(out, &card)?))?;
    let written = write_atomically(&paths[0], |out| match format {
        ExportFormat::Torch => tensor_files::write_weights(out, &weights),
        ExportFormat::Onnx => {
            let mut layers = Layers::new(&weights);
            build(&mut layers);
            out.write_all(&layers.graph.into_file())
        }
    });
    written.inspect_err(|_| _ = std::fs::remove_file(&paths[1])).map(|()| paths)
}
