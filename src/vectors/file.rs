//! An open vector file, of whatever format.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::dictionary::Dictionary;
use super::fasttext::{self, FastText, FastTextInfo, Rows};
use super::{Mapped, word2vec};
use crate::backend::cpu::words::WordKernels;
use crate::error::{Error, Result, require};
use crate::fingerprint::Fingerprint;

/// A text file up to this size has all its numbers checked on opening, which takes a moment.
const CHECKED_TEXT_BYTES: usize = 32 << 20;

/// A way to store vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Format {
    /// fastText's `.bin` or `.ftz`.
    Fasttext,
    /// A line with the counts, then each word with raw floats.
    Word2vecBinary,
    /// A line with the counts, then a line for each word; fastText calls it `.vec`.
    Word2vecText,
    /// Only a line for each word.
    Glove,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Fasttext => "fastText",
            Self::Word2vecBinary => "word2vec binary",
            Self::Word2vecText => "word2vec text",
            Self::Glove => "GloVe text",
        })
    }
}

/// What a vector file holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Info {
    /// How it is stored.
    pub format: Format,
    /// How many words it has.
    pub words: usize,
    /// The length of a vector.
    pub dimensions: usize,
    /// The size of the file.
    pub bytes: u64,
    /// The header of a fastText file.
    #[serde(flatten)]
    pub fasttext: Option<FastTextInfo>,
}

/// Where a word's vector came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    /// The file has the word.
    Word,
    /// The word is new, and its vector is made from its character n-grams.
    Subwords,
    /// The file has nothing for it, and its vector is zero.
    Nothing,
}

/// A mapped vector file. Only an index of its words is held in memory, and rows are read when they are asked for.
///
/// Words are bytes, whatever their encoding. The file is never written to, and must not be changed in place while
/// it is open; replacing it by a rename is safe.
#[derive(Debug)]
pub struct Vectors {
    path: PathBuf,
    pub(super) bytes: Mapped,
    pub(super) dictionary: Dictionary,
    pub(super) kernels: WordKernels,
    format: Format,
    dimensions: usize,
    fasttext: Option<FastText>,
}

impl Vectors {
    /// Maps a file, whose format is told from its content. For gzip files, URLs and runs there is
    /// [`open_vectors`](crate::experiment::open_vectors).
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (path, bytes) = (path.as_ref().to_owned(), Mapped::open(path.as_ref())?);
        let damaged = |problem| damaged(&path, problem);
        let (format, dimensions, spans, fasttext) = if fasttext::is_fasttext(&bytes) {
            let (model, spans) = FastText::parse(&bytes).map_err(damaged)?;
            (Format::Fasttext, model.dimensions, spans, Some(model))
        } else {
            let unknown = || Error::Data(format!("{} {}", path.display(), describe_unknown(&bytes)));
            let records = word2vec::parse(&bytes).ok_or_else(unknown)?.map_err(damaged)?;
            (records.format, records.dimensions, records.spans, None)
        };
        let dictionary = Dictionary::new(&bytes, spans).map_err(damaged)?;
        let vectors = Self { path, bytes, dictionary, kernels: WordKernels::fastest(), format, dimensions, fasttext };
        if matches!(format, Format::Word2vecText | Format::Glove) && vectors.bytes.len() <= CHECKED_TEXT_BYTES {
            let mut vector = vec![0.0; dimensions];
            (0..vectors.len()).try_for_each(|row| vectors.read_row(row, &mut vector))?;
        }
        vectors.bytes.expect_scattered_reads(true);
        Ok(vectors)
    }

    /// The file that is mapped.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What it holds.
    pub fn info(&self) -> Info {
        let Self { format, dimensions, .. } = *self;
        let fasttext = self.fasttext().map(|model| model.info.clone());
        Info { format, words: self.len(), dimensions, bytes: self.bytes.len() as u64, fasttext }
    }

    /// The length of a vector.
    pub fn dimensions(&self) -> usize {
        self.dimensions
    }

    /// How many words it has.
    pub fn len(&self) -> usize {
        self.fasttext().map_or(self.dictionary.spans.len(), |model| model.words)
    }

    /// Whether it has no words.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its words, in the order of their rows; that is usually the most frequent first.
    pub fn words(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len()).map(|row| self.word(row))
    }

    /// The row of `word`, if the file has it.
    pub fn find(&self, word: impl AsRef<[u8]>) -> Option<usize> {
        self.dictionary.find(&self.bytes, word.as_ref()).filter(|&row| row < self.len())
    }

    /// The vector of `word`, unless the file has neither the word nor any of its subwords.
    pub fn get(&self, word: impl AsRef<[u8]>) -> Result<Option<Vec<f32>>> {
        let mut vector = vec![0.0; self.dimensions];
        Ok((self.read(word, &mut vector)? != Found::Nothing).then_some(vector))
    }

    /// Writes the vector of `word` to `vector`, such as a row of an embedding table. Threads may call this at once.
    pub fn read(&self, word: impl AsRef<[u8]>, vector: &mut [f32]) -> Result<Found> {
        let (word, room) = (word.as_ref(), vector.len());
        require!(room == self.dimensions, "vectors", "there is room for {room} values, not {}", self.dimensions);
        let found = match self.fasttext() {
            Some(model) => {
                self.dictionary.prefetch(word);
                self.compose(model, word, || self.find(word), vector)
            }
            None => {
                vector.fill(0.0);
                self.find(word).map_or(Ok(Found::Nothing), |row| self.read_row(row, vector).map(|()| Found::Word))?
            }
        };
        self.ensure_finite(word, vector).map(|()| found)
    }

    /// A SHA-256 of the file's size and of 256 evenly spaced pieces, in hexadecimal. It is quick for any size, and tells
    /// apart files that were trained or cut differently, but may miss a small edit in a file over 1 MiB.
    pub fn fingerprint(&self) -> String {
        const PIECES: usize = 256;
        const PIECE_BYTES: usize = 4096;
        let mut hash = Fingerprint::default();
        hash.add(&(self.bytes.len() as u64).to_le_bytes());
        for piece in self.bytes.chunks(self.bytes.len().div_ceil(PIECES)) {
            hash.add(&piece[..piece.len().min(PIECE_BYTES)]);
        }
        hash.finish()
    }

    pub(super) fn fasttext(&self) -> Option<&FastText> {
        self.fasttext.as_ref()
    }

    pub(super) fn word(&self, row: usize) -> &[u8] {
        &self.bytes[self.dictionary.spans.get(row)]
    }

    pub(super) fn read_row(&self, row: usize, vector: &mut [f32]) -> Result<()> {
        let after_word = self.dictionary.spans.get(row).end;
        if let Some(model) = self.fasttext() {
            self.compose(model, self.word(row), || Some(row), vector);
        } else if self.format == Format::Word2vecBinary {
            let (values, _) = self.bytes[after_word + 1..].as_chunks();
            vector.iter_mut().zip(values).for_each(|(value, &stored)| *value = f32::from_le_bytes(stored));
        } else {
            word2vec::read_numbers(&self.bytes, after_word, vector).map_err(|problem| damaged(&self.path, problem))?;
        }
        Ok(())
    }

    /// The rows lie far apart, so those of the n-grams are asked for before the word's `own` is even looked for.
    fn compose(&self, model: &FastText, word: &[u8], own: impl Fn() -> Option<usize>, vector: &mut [f32]) -> Found {
        let mut rows = Rows::new();

        model.push_subwords(word, &mut rows);
        model.prefetch(&self.bytes, &rows);
        let own = own();
        model.prefetch(&self.bytes, own.as_slice());
        own.into_iter().for_each(|row| rows.insert(0, row));
        model.average(&self.bytes, self.kernels, &rows, vector);
        match (own, rows.is_empty()) {
            (Some(_), _) => Found::Word,
            (None, false) => Found::Subwords,
            (None, true) => Found::Nothing,
        }
    }

    /// Scales `vector` to length 1, unless it has no direction: it is zero or not finite.
    pub(super) fn normalize(&self, vector: &mut [f32]) -> bool {
        let square = self.kernels.dot(vector, vector);
        if square.is_normal() {
            let factor = square.sqrt().recip();
            vector.iter_mut().for_each(|value| *value *= factor);
        }
        square.is_normal()
    }

    pub(super) fn ensure_finite(&self, text: &[u8], values: &[f32]) -> Result<()> {
        if values.iter().fold(true, |finite, value| finite & value.is_finite()) {
            return Ok(());
        }
        Err(damaged(&self.path, format!("the values for '{}' are not all finite", String::from_utf8_lossy(text))))
    }
}

fn damaged(path: &Path, problem: String) -> Error {
    Error::Data(format!("{} is damaged or cut short: {problem}", path.display()))
}

fn describe_unknown(bytes: &[u8]) -> &'static str {
    match bytes {
        _ if bytes.trim_ascii().is_empty() => "is empty",
        [0x1f, 0x8b, ..] => "is gzip, and must be unpacked before it can be mapped",
        [b'P', b'K', 3, 4, ..] => "is a zip archive; unzip it and name the vector file inside",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "is UTF-16; save it as UTF-8",
        [0x80, 2..=5, ..] => "is a Python pickle; in gensim, write the vectors with save_word2vec_format",
        _ if bytes.starts_with(b"version https://git-lfs") => "is a Git LFS pointer; fetch the file with git lfs pull",
        _ => {
            "is not a vector file: it has no fastText header, and its first line is neither two counts (word2vec) nor \
             a word and numbers (GloVe), parted by spaces or tabs"
        }
    }
}
