//! Opening word vectors wherever they are, and the checkpoint of a run that trains them.

use std::io::{self, Write};

use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::folder::{CHECKPOINT, Folder, VECTORS};
use super::records::VectorEpoch;
use super::tensor_files::write_header;
use crate::data::{self, ReadEvent, Source};
use crate::error::{Error, Result};
use crate::models::{Word2vec, Word2vecProgress};
use crate::vectors::{Mapped, Vectors, write_row};

const MATRICES: [&str; 2] = ["input", "output"];
const HEADER_KEY: &str = "vector_checkpoint";

/// The vectors in a file or in a run's folder. A URL is downloaded, and gzip unpacked, once into the cache.
pub fn open_vectors(source: &Source, listen: &mut dyn FnMut(ReadEvent)) -> Result<Vectors> {
    match source {
        Source::Path(run) if run.join(VECTORS).is_file() => Vectors::open(run.join(VECTORS)),
        Source::Path(folder) if folder.is_dir() => Err(Error::Data(format!(
            "{source} is a folder without {VECTORS}; name a vector file, or a finished word2vec or fasttext run"
        ))),
        _ => Vectors::open(data::plain_file(source, listen)?),
    }
}

/// What a run has done.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct History {
    pub epochs: Vec<VectorEpoch>,
    /// The time spent on an epoch that is not finished.
    pub seconds_in_epoch: f64,
}

/// Writes safetensors row by row, as a copy of the matrices might not fit in memory.
pub(super) fn write_checkpoint(out: &mut dyn Write, model: &mut Word2vec, history: &History) -> io::Result<()> {
    let shapes = MATRICES.into_iter().zip(model.matrices.iter().map(|matrix| matrix.shape().to_vec()));
    write_header(out, shapes, (HEADER_KEY, &json!([model.progress, history]).to_string()))?;
    model.matrices.iter_mut().flat_map(|matrix| matrix.rows()).try_for_each(|row| write_row(out, row))
}

pub(super) fn restore_checkpoint(folder: &Folder, model: &mut Word2vec) -> Result<History> {
    let bytes = Mapped::open(&folder.0.join(CHECKPOINT))?;
    let mut restore = || -> Result<History, Box<dyn std::error::Error>> {
        let (tensors, (_, header)) = (SafeTensors::deserialize(&bytes)?, SafeTensors::read_metadata(&bytes)?);
        let state = header.metadata().as_ref().and_then(|entries| entries.get(HEADER_KEY));
        let (progress, history): (Word2vecProgress, History) =
            serde_json::from_str(state.ok_or("it is not a checkpoint")?)?;
        if progress.chunks / model.chunks_per_epoch() != history.epochs.len() as u64 {
            return Err("its progress does not fit the text".into());
        }
        for (name, matrix) in MATRICES.iter().zip(&mut model.matrices) {
            let tensor = tensors.tensor(name)?;
            if tensor.dtype() != Dtype::F32 || tensor.shape() != matrix.shape() {
                return Err(format!("its {name} matrix does not fit the model").into());
            }
            let stored = tensor.data().as_chunks().0;
            matrix.rows().flatten().zip(stored).for_each(|(value, &stored)| *value = f32::from_le_bytes(stored));
        }
        model.progress = progress;
        Ok(history)
    };
    restore().map_err(|problem| folder.damaged(CHECKPOINT, problem))
}
