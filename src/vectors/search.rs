//! Nearest neighbours by cosine. An index only rules rows out, so the answers are the same with and without one.

use std::ops::Range;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde::Serialize;

use super::Vectors;
use super::index::Index;
use crate::backend::cpu::words::BLOCK_ROWS;
use crate::error::{Error, Result, require};

/// An index up to this size is built in a moment, and not worth a file.
const IN_MEMORY_BYTES: usize = 16 << 20;
/// Queries that share one pass over the rows.
const QUERIES_PER_PASS: usize = 64;

/// A word that is close to a query.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Neighbour {
    /// The word, with U+FFFD for bytes that are not UTF-8.
    pub word: String,
    /// The cosine of its angle to the query.
    pub similarity: f32,
    /// Its row in the file.
    pub row: usize,
}

pub(super) struct Query {
    /// Of length 1.
    pub direction: Vec<f32>,
    /// Rows that are no answer.
    pub excluded: Vec<usize>,
}

/// Finds neighbours, on the threads of the current rayon pool.
#[derive(Debug)]
pub struct Search<'a> {
    vectors: &'a Vectors,
    /// Only so many of the first rows are searched.
    rows: usize,
    index: Option<Index>,
}

impl<'a> Search<'a> {
    /// A search that reads all vectors for each query. It needs no preparation, memory or disk space.
    pub fn direct(vectors: &'a Vectors) -> Self {
        Self { vectors, rows: vectors.len(), index: None }
    }

    /// A search through an index of one byte a value. A large one is kept in the folder `cache`, and mapped from there
    /// for as long as the vector file stays the same. While it is built, `progress` hears how many words are done.
    pub fn indexed(vectors: &'a Vectors, cache: &Path, progress: &mut dyn FnMut(usize)) -> Result<Self> {
        if Index::bytes(vectors, vectors.len()) <= IN_MEMORY_BYTES {
            return Self::among_first(vectors, vectors.len());
        }
        Ok(Self { index: Some(Index::cached(vectors, cache, progress)?), ..Self::direct(vectors) })
    }

    /// Where the `refrain` program keeps its indexes.
    pub fn cache_folder() -> Result<PathBuf> {
        crate::cache::subfolder("indexes")
    }

    pub(super) fn among_first(vectors: &'a Vectors, rows: usize) -> Result<Self> {
        Ok(Self { vectors, rows, index: Some(Index::in_memory(vectors, rows)?) })
    }

    /// The `count` words nearest to `word`, the nearest first.
    pub fn similar(&self, word: impl AsRef<[u8]>, count: usize) -> Result<Vec<Neighbour>> {
        self.answer(self.vectors.query(&[(word.as_ref(), 1.0)])?, count)
    }

    /// Answers "`a` is to `b` as `c` is to what?" with the words nearest to `b - a + c`, each of length 1.
    pub fn analogy(&self, [a, b, c]: [impl AsRef<[u8]>; 3], count: usize) -> Result<Vec<Neighbour>> {
        self.answer(self.vectors.query(&[(a.as_ref(), -1.0), (b.as_ref(), 1.0), (c.as_ref(), 1.0)])?, count)
    }

    /// The `count` words nearest to any vector.
    pub fn nearest(&self, vector: &[f32], count: usize) -> Result<Vec<Neighbour>> {
        let (mut direction, dimensions) = (vector.to_vec(), self.vectors.dimensions());
        require!(vector.len() == dimensions, "nearest", "the vector has {} values, not {dimensions}", vector.len());
        require!(self.vectors.normalize(&mut direction), "nearest", "the vector is zero or not finite");
        self.answer(Query { direction, excluded: Vec::new() }, count)
    }

    fn answer(&self, query: Query, count: usize) -> Result<Vec<Neighbour>> {
        let best = self.best_rows(&[query], count)?.concat();
        let word = |row| String::from_utf8_lossy(self.vectors.word(row)).into();
        Ok(best
            .into_iter()
            .map(|(row, cosine)| Neighbour { word: word(row), similarity: cosine.clamp(-1.0, 1.0), row })
            .collect())
    }

    /// For each query, its `count` best rows with their cosines.
    pub(super) fn best_rows(&self, queries: &[Query], count: usize) -> Result<Vec<Vec<(usize, f32)>>> {
        let (blocks, passes) = (self.rows.div_ceil(BLOCK_ROWS), queries.len().div_ceil(QUERIES_PER_PASS));
        let parts = rayon::current_num_threads().div_ceil(passes.max(1));
        let pass = |queries: &[Query]| {
            let scan = |part| self.scan(queries, blocks * part / parts..blocks * (part + 1) / parts, count);
            let by_part: Vec<_> = (0..parts).into_par_iter().map(scan).collect::<Result<_>>()?;
            let merged = |query: usize| {
                let mut all = Best::new(count);
                all.rows.extend(by_part.iter().flat_map(|part| &part[query].rows));
                all.trim();
                all.rows
            };
            Ok((0..queries.len()).map(merged).collect())
        };
        let run = || queries.par_chunks(QUERIES_PER_PASS).map(pass).collect::<Result<Vec<Vec<_>>>>();
        Ok(if self.index.is_some() { run() } else { self.vectors.reading_all(run) }?.concat())
    }

    fn scan(&self, queries: &[Query], blocks: Range<usize>, count: usize) -> Result<Vec<Best>> {
        let (vectors, mut vector) = (self.vectors, vec![0.0; self.vectors.dimensions()]);
        let mut bests = vec![Best::new(count); queries.len()];
        // Each code is within half a step of its value; the rest allows for rounding in the sums.
        let half_step = 0.501 + 2e-5 * vector.len() as f32;
        let margin = |query: &Query| half_step * query.direction.iter().map(|value| value.abs()).sum::<f32>();
        let margins: Vec<f32> = queries.iter().map(margin).collect();
        for block in blocks {
            let indexed = self.index.as_ref().map(|index| index.block(block, vector.len()));
            for ((query, best), margin) in queries.iter().zip(&mut bests).zip(&margins) {
                let ceilings = indexed.map_or([f32::INFINITY; BLOCK_ROWS], |(steps, codes)| {
                    let scores = vectors.kernels.score_block(&query.direction, codes);
                    std::array::from_fn(|row| steps[row] * (scores[row] + margin))
                });
                if !ceilings.iter().fold(false, |any, &ceiling| any | (ceiling >= best.bar)) {
                    continue;
                }
                for (row, ceiling) in (block * BLOCK_ROWS..self.rows).zip(ceilings) {
                    if ceiling >= best.bar && !query.excluded.contains(&row) {
                        vectors.read_row(row, &mut vector)?;
                        let has_direction = vectors.normalize(&mut vector);
                        let cosine = vectors.kernels.dot(&vector, &query.direction);
                        // The second row of a word that occurs twice is nobody's vector.
                        if has_direction && cosine > best.bar && vectors.find(vectors.word(row)) == Some(row) {
                            best.offer(row, cosine);
                        }
                    }
                }
            }
        }
        Ok(bests)
    }
}

/// The best rows so far, among some that are not.
#[derive(Clone)]
struct Best {
    count: usize,
    rows: Vec<(usize, f32)>,
    /// The cosine to beat.
    bar: f32,
}

impl Best {
    fn new(count: usize) -> Self {
        Self { count, rows: Vec::new(), bar: f32::NEG_INFINITY }
    }

    fn offer(&mut self, row: usize, cosine: f32) {
        self.rows.push((row, cosine));
        if self.rows.len() >= self.count.saturating_add(self.count / 4) {
            self.trim();
            self.bar = self.rows.last().map_or(f32::INFINITY, |&(_, cosine)| cosine);
        }
    }

    /// Of equal rows the earlier one wins, however the work was shared.
    fn trim(&mut self) {
        self.rows.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        self.rows.truncate(self.count);
    }
}

impl Vectors {
    /// The weighted sum of the directions of some words, which are themselves no answer.
    fn query(&self, terms: &[(&[u8], f32)]) -> Result<Query> {
        let (mut direction, path) = (vec![0.0; self.dimensions()], self.path().display());
        for &(word, weight) in terms {
            let shown = String::from_utf8_lossy(word);
            let mut vector =
                self.get(word)?.ok_or_else(|| Error::Data(format!("{path} has no vector for '{shown}'")))?;
            if !self.normalize(&mut vector) {
                return Err(Error::Data(format!("the vector of '{shown}' in {path} is zero, so it has no neighbours")));
            }
            direction.iter_mut().zip(vector).for_each(|(sum, value)| *sum += weight * value);
        }
        if !self.normalize(&mut direction) {
            return Err(Error::Data("the vectors of these words cancel out".into()));
        }
        Ok(Query { direction, excluded: terms.iter().filter_map(|(word, _)| self.find(word)).collect() })
    }

    /// Lets the system read ahead from the disk during `work`.
    pub(super) fn reading_all<T>(&self, work: impl FnOnce() -> T) -> T {
        self.bytes.expect_scattered_reads(false);
        let result = work();
        self.bytes.expect_scattered_reads(true);
        result
    }
}
