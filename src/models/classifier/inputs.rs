//! From cleaned texts to the rows of a network's table.

use std::sync::Arc;

use hashbrown::HashMap;
use rayon::prelude::*;

use super::features::{Features, words};
use super::sparse::{Entry, Sparse};
use crate::backend::comm::Replicas;
use crate::data::Texts;
use crate::error::Result;
use crate::vectors::Vectors;

/// A long word keeps itself and its first n-grams.
pub(crate) const MOST_PIECES: usize = 24;

/// Some texts, as a network reads them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Inputs {
    /// Each text's n-grams; or its words in order, as rows of `words`.
    pub(super) texts: Sparse,
    /// Each distinct word's rows of the table. Ids past its end count on in `outside`.
    pub(super) words: Sparse,
    /// The vectors, from a file, of the words that the table lacks.
    pub(super) outside: Arc<Vec<f32>>,
}

impl Inputs {
    pub fn len(&self) -> usize {
        self.texts.len()
    }

    /// Those of rank 0.
    pub fn shared(self, replicas: &Replicas) -> Result<Self> {
        let (texts, words) = (self.texts.shared(replicas)?, self.words.shared(replicas)?);
        Ok(Self { texts, words, outside: replicas.broadcast(Arc::unwrap_or_clone(self.outside))? })
    }
}

/// Opens the model's vector file, if it has one. It is called only for words that the table lacks.
pub(crate) type VectorFile<'a> = &'a dyn Fn() -> Result<Option<Arc<Vectors>>>;

#[derive(Clone, Debug)]
pub(crate) struct Encoder {
    /// What each row of the table stands for.
    pub rows: Features,
    /// `None` if a text is one bag of n-grams.
    pub max_tokens: Option<usize>,
}

impl Encoder {
    pub fn encode(&self, texts: &Texts, file: VectorFile) -> Result<Inputs> {
        let Some(max_tokens) = self.max_tokens else {
            return Ok(Inputs { texts: self.rows.encode_all(texts), ..Inputs::default() });
        };
        let (distinct, numbers) = number_words(texts, max_tokens);
        let known = Sparse::from_fn(distinct.len(), |word, pieces| {
            self.rows.encode(distinct[word], pieces);
            pieces.truncate(MOST_PIECES);
            // Random vectors keep their length in such a sum.
            let weight = (pieces.len() as f32).sqrt().recip();
            pieces.iter_mut().for_each(|piece| piece.weight = weight);
        });
        let texts = Sparse::from_fn(texts.len(), |row, entries| {
            entries.extend(words(texts.get(row)).take(max_tokens).map(|word| Entry { id: numbers[word], weight: 1.0 }));
        });
        let lacking: Vec<usize> = (0..distinct.len()).filter(|&word| known.row(word).is_empty()).collect();
        let Some(file) = if lacking.is_empty() { Ok(None) } else { file() }? else {
            return Ok(Inputs { texts, words: known, ..Inputs::default() });
        };
        let words = Sparse::from_fn(distinct.len(), |word, pieces| match lacking.binary_search(&word) {
            Ok(place) => pieces.push(Entry { id: (self.rows.len() + place) as u32, weight: 1.0 }),
            Err(_) => pieces.extend(known.row(word)),
        });
        let lacking: Vec<&str> = lacking.into_iter().map(|word| distinct[word]).collect();
        Ok(Inputs { texts, words, outside: Arc::new(look_up(&file, &lacking)?) })
    }

    /// The table's first values: the vector of each word that has a row. All of them occur in `texts`.
    pub fn table_from(&self, file: &Vectors, texts: &Texts) -> Result<Vec<f32>> {
        let (mut by_row, mut rows) = (vec![""; self.rows.len()], Vec::new());
        for word in number_words(texts, usize::MAX).0 {
            self.rows.encode(word, &mut rows);
            rows.drain(..).for_each(|row| by_row[row.id as usize] = word);
        }
        look_up(file, &by_row)
    }
}

/// In the order in which they first occur, and the place of each in that list.
fn number_words(texts: &Texts, max_tokens: usize) -> (Vec<&str>, HashMap<&str, u32>) {
    let (mut distinct, mut numbers) = (Vec::new(), HashMap::new());
    for word in texts.iter().flat_map(|text| words(text).take(max_tokens)) {
        numbers.entry(word).or_insert_with(|| {
            distinct.push(word);
            distinct.len() as u32 - 1
        });
    }
    (distinct, numbers)
}

fn look_up(file: &Vectors, words: &[&str]) -> Result<Vec<f32>> {
    let mut table = vec![0.0; words.len() * file.dimensions()];
    let rows = table.par_chunks_mut(file.dimensions()).zip(words);
    rows.try_for_each(|(row, word)| file.read(word, row).map(drop)).map(|()| table)
}
