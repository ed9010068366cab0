//! fastText's `.bin` and `.ftz` files: a header, a dictionary, an input matrix and an output matrix.

mod classify;
mod matrix;
mod ngrams;
mod write;

use hashbrown::HashMap;
use serde::Serialize;
use smallvec::SmallVec;

pub use classify::Prediction;
use matrix::Matrix;
pub(crate) use ngrams::{Ngrams, is_separator};
pub(crate) use write::{FastTextHeader, write_fasttext};

use super::dictionary::{MAX_WORDS, Spans};
use super::fields::{Fields, within};
use super::{MAX_DIMENSIONS, Parsed};
use crate::backend::cpu::words::{WordKernels, prefetch};

/// The longest n-gram, of characters or of words.
pub(crate) const MAX_NGRAM: usize = 255;

const CACHE_LINE: usize = 64;
const MAGIC: [u8; 4] = 793_712_314_i32.to_le_bytes();
const NEWEST_VERSION: usize = 12;
const END_OF_LINE: &[u8] = b"</s>";
/// By their numbers in the header, from 1.
const LOSSES: [&str; 4] = ["hs", "ns", "softmax", "ova"];
const MODELS: [&str; 3] = ["cbow", "skipgram", "supervised"];
/// What follows a word of the dictionary and its zero byte: a count and a type.
const ENTRY_TAIL: usize = 9;

/// Rows of the input matrix.
pub(super) type Rows = SmallVec<[usize; 64]>;

/// What the header of a fastText file says, under fastText's own names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FastTextInfo {
    /// `None` for the oldest files, which have no version.
    pub version: Option<usize>,
    /// `cbow`, `skipgram` or `supervised`.
    pub model: &'static str,
    /// `hs`, `ns`, `softmax` or `ova`.
    pub loss: &'static str,
    /// The shortest character n-gram.
    pub minn: usize,
    /// The longest; 0 if there are none.
    pub maxn: usize,
    /// How many buckets n-grams are hashed into.
    pub bucket: usize,
    /// The longest n-gram of words.
    pub word_ngrams: usize,
    /// How many labels it predicts.
    pub labels: usize,
    /// Whether the vectors are product-quantized.
    pub quantized: bool,
}

#[derive(Debug)]
pub(super) struct FastText {
    pub info: FastTextInfo,
    pub dimensions: usize,
    /// The dictionary has the labels after these.
    pub words: usize,
    /// In a pruned model, the place of each bucket that was kept.
    kept: Option<HashMap<u32, usize>>,
    input: Matrix,
    output: Matrix,
}

/// The oldest files have no magic number, but their loss and model are small numbers at a fixed place.
pub(super) fn is_fasttext(bytes: &[u8]) -> bool {
    bytes.starts_with(&MAGIC) || matches!(bytes.get(24..32), Some([1..=3, 0, 0, 0, 1..=3, 0, 0, 0]))
}

impl FastText {
    pub fn parse(bytes: &[u8]) -> Parsed<(Self, Spans)> {
        let has_version = bytes.starts_with(&MAGIC);
        let fields = &mut Fields { bytes, at: if has_version { MAGIC.len() } else { 0 } };
        let version = has_version.then(|| fields.int("the version", 11..=NEWEST_VERSION)).transpose()?;
        let dimensions = fields.int("dim", 1..=MAX_DIMENSIONS)?;
        fields.skip("ws, epoch, minCount and neg", 4, 4)?;
        let word_ngrams = fields.int("wordNgrams", 0..=MAX_NGRAM)?;
        let loss = LOSSES[fields.int("loss", 1..=LOSSES.len())? - 1];
        let model = MODELS[fields.int("model", 1..=MODELS.len())? - 1];
        let bucket = fields.int("bucket", 0..=MAX_WORDS)?;
        let (minn, maxn) = (fields.int("minn", 0..=MAX_NGRAM)?, fields.int("maxn", 0..=MAX_NGRAM)?);
        fields.skip("lrUpdateRate and t", 1, 12)?;
        let supervised = model == "supervised";
        // Classifiers were trained without character n-grams until version 12, whatever their header says.
        let maxn = if supervised && version < Some(12) { 0 } else { maxn };

        let entries = fields.int("the dictionary's size", 0..=MAX_WORDS)?;
        let words = fields.int("the dictionary's nwords", 0..=entries)?;
        let labels =
            fields.int("the dictionary's nlabels (its size less nwords)", entries - words..=entries - words)?;
        fields.skip("the dictionary's ntokens", 1, 8)?;
        let kept_count = if has_version { i64::from_le_bytes(fields.array("pruneidx_size")?) } else { -1 };
        let spans = parse_entries(fields, words, entries)?;
        let kept = (kept_count != -1).then(|| parse_kept(fields, kept_count, bucket)).transpose()?;

        let quantized = has_version && fields.flag("the input matrix's quantization flag")?;
        // Only quantized models are pruned, but some early writers stored a count of 0 for "not pruned".
        let kept = kept.filter(|kept| quantized || !kept.is_empty());
        let input_rows = words + kept.as_ref().map_or(bucket, HashMap::len);
        let input = Matrix::parse(fields, "the input matrix", quantized, Some(input_rows), dimensions)?;
        let quantized_output = has_version && fields.flag("the output matrix's quantization flag")? && quantized;
        let output_rows = supervised.then_some(labels);
        let output = Matrix::parse(fields, "the output matrix", quantized_output, output_rows, dimensions)?;

        let info = FastTextInfo { version, model, loss, minn, maxn, bucket, word_ngrams, labels, quantized };
        Ok((Self { info, dimensions, words, kept, input, output }, spans))
    }

    /// Appends the rows of the character n-grams of `word`.
    pub fn push_subwords(&self, word: &[u8], rows: &mut Rows) {
        // The oldest versions cut the end-of-line token into n-grams like any word.
        if word != END_OF_LINE || self.info.version.is_none() {
            let ngrams = Ngrams { shortest: self.info.minn, longest: self.info.maxn, buckets: self.info.bucket as u32 };
            ngrams.for_each_bucket(word, |bucket| self.push_bucket(bucket, rows));
        }
    }

    fn push_bucket(&self, bucket: u32, rows: &mut Rows) {
        if let Some(place) = self.kept.as_ref().map_or(Some(bucket as usize), |kept| kept.get(&bucket).copied()) {
            rows.push(self.words + place);
        }
    }

    pub fn prefetch(&self, bytes: &[u8], rows: &[usize]) {
        if let Matrix::Dense { start } = self.input {
            let size = 4 * self.dimensions;
            rows.iter()
                .flat_map(|row| bytes[start + row * size..][..size].iter().step_by(CACHE_LINE))
                .for_each(prefetch);
        }
    }

    pub fn average(&self, bytes: &[u8], kernels: WordKernels, rows: &[usize], mean: &mut [f32]) {
        self.input.average(bytes, kernels, rows, mean);
    }
}

fn parse_entries(fields: &mut Fields, words: usize, entries: usize) -> Parsed<Spans> {
    fields.ensure_room(&format!("the dictionary, whose size is {entries}"), entries, 1 + ENTRY_TAIL)?;
    let mut spans = Spans::default();
    for entry in 0..entries {
        let word = fields.until(0).filter(|_| fields.left() >= ENTRY_TAIL);
        spans.push(word.ok_or_else(|| format!("it ends within entry {} of the dictionary", entry + 1))?)?;
        fields.at += ENTRY_TAIL;
        let (found, expected) = (fields.bytes[fields.at - 1], u8::from(entry >= words));
        if found != expected {
            return Err(format!(
                "the type of entry {} of the dictionary is {found}, but must be {expected}",
                entry + 1
            ));
        }
    }
    Ok(spans)
}

fn parse_kept(fields: &mut Fields, count: i64, buckets: usize) -> Parsed<HashMap<u32, usize>> {
    let count = within("pruneidx_size", count, 0..=buckets)?;
    fields.ensure_room(&format!("pruneidx, whose size is {count}"), count, 8)?;
    let mut kept = HashMap::new();
    for _ in 0..count {
        let bucket = fields.int("a bucket in pruneidx", 0..=buckets - 1)?;
        if kept.insert(bucket as u32, fields.int("a row in pruneidx", 0..=count - 1)?).is_some() {
            return Err(format!("pruneidx has the bucket {bucket} twice"));
        }
    }
    Ok(kept)
}
