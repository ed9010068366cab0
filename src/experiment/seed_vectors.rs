//! Starting a language model's embedding from a file of word vectors.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::open_vectors;
use crate::data::{ReadEvent, Source};
use crate::error::{Error, Result};
use crate::tensor::Tensor;
use crate::text::Vocabulary;

/// The word vectors that a language model starts from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SeedVectors {
    /// A vector file, a `word2vec` or `fasttext` run, or a URL. If it is empty, vectors start at random.
    pub path: String,
}

impl SeedVectors {
    pub(super) fn source(&self) -> Option<Source> {
        (!self.path.is_empty()).then(|| OsString::from(&self.path).into())
    }
}

/// Replaces the rows of `table` whose words `source` has. They are scaled, all alike, to the size of the rows they
/// replace, which is the one that the rest of the model is made for.
pub(super) fn seed(
    table: &Tensor,
    words: &Vocabulary,
    source: &Source,
    listen: &mut dyn FnMut(ReadEvent),
) -> Result<()> {
    let (file, width) = (open_vectors(source, listen)?, table.shape()[1]);
    if file.dimensions() != width {
        let theirs = file.dimensions();
        return Err(Error::Usage(format!(
            "model.embedding is {width}, but the vectors in {source} have {theirs} values"
        )));
    }
    let (mut values, mut found) = (table.to_vec::<f32>()?, Vec::new());
    for id in Vocabulary::UNKNOWN as usize + 1..words.size() {
        found.extend(file.get(words.token(id as u32))?.map(|vector| (id * width..(id + 1) * width, vector)));
    }
    let square = |values: &[f32]| values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>();
    let ours: f64 = found.iter().map(|(row, _)| square(&values[row.clone()])).sum();
    let theirs: f64 = found.iter().map(|(_, vector)| square(vector)).sum();
    if theirs == 0.0 {
        return Err(Error::Data(format!("{source} has a vector for none of the text's words")));
    }
    let scale = (ours / theirs).sqrt() as f32;
    for (row, vector) in &found {
        values[row.clone()].iter_mut().zip(vector).for_each(|(value, given)| *value = given * scale);
    }
    let note = format!("{} of {} words start from their vectors in {source}", found.len(), words.size() - 1);
    listen(ReadEvent::Noted { note: &note });
    table.write(&values)
}
