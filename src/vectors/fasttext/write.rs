//! Writing an unsupervised model as fastText's version 12.

use std::io::{self, Write};

use super::{MAGIC, NEWEST_VERSION, Ngrams};
use crate::vectors::word2vec::write_row;

/// How a model was trained.
pub(crate) struct FastTextHeader {
    pub dimensions: usize,
    pub window: usize,
    pub epochs: usize,
    pub min_count: usize,
    pub negatives: usize,
    pub is_cbow: bool,
    pub ngrams: Ngrams,
    pub subsample: f64,
    pub tokens: u64,
}

/// `words` have their counts. `input` has a row for each word and then for each bucket, and `output` for each word.
pub(crate) fn write_fasttext<'a>(
    out: &mut dyn Write,
    header: &FastTextHeader,
    words: &[(Box<[u8]>, u64)],
    input: &mut dyn Iterator<Item = &'a [f32]>,
    output: &mut dyn Iterator<Item = &'a [f32]>,
) -> io::Result<()> {
    const WORD_NGRAMS: usize = 1;
    const NEGATIVE_SAMPLING: usize = 2;
    const RATE_UPDATE_INTERVAL: usize = 100;
    const NOT_PRUNED: i64 = -1;
    let ints = |values: &[usize]| values.iter().flat_map(|&value| (value as i32).to_le_bytes()).collect::<Vec<_>>();
    let &FastTextHeader { dimensions, window, epochs, min_count, negatives, ngrams, .. } = header;
    let (model, buckets) = (if header.is_cbow { 1 } else { 2 }, ngrams.buckets as usize);

    out.write_all(&MAGIC)?;
    out.write_all(&ints(&[NEWEST_VERSION, dimensions, window, epochs, min_count, negatives, WORD_NGRAMS]))?;
    out.write_all(&ints(&[NEGATIVE_SAMPLING, model, buckets, ngrams.shortest, ngrams.longest, RATE_UPDATE_INTERVAL]))?;
    out.write_all(&header.subsample.to_le_bytes())?;
    out.write_all(&ints(&[words.len(), words.len(), 0]))?;
    out.write_all(&[header.tokens.to_le_bytes(), NOT_PRUNED.to_le_bytes()].concat())?;
    for (word, count) in words {
        out.write_all(&[word, &[0][..], &count.to_le_bytes(), &[0]].concat())?;
    }
    let mut write_matrix = |count: usize, mut rows: &mut dyn Iterator<Item = &'a [f32]>| {
        out.write_all(&[&[0][..], &(count as u64).to_le_bytes(), &(dimensions as u64).to_le_bytes()].concat())?;
        Iterator::try_for_each(&mut rows, |row| write_row(out, row))
    };
    write_matrix(words.len() + buckets, input)?;
    write_matrix(words.len(), output)
}
