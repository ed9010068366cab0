//! Word vectors, read in place from fastText, word2vec and GloVe files.
//!
//! ```
//! use refrain::vectors::{Search, Vectors};
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("animals.txt");
//! std::fs::write(&path, "cat 1 0.1\ndog 1 0.2\ncod 0 1\n")?;
//!
//! let vectors = Vectors::open(&path)?;
//! assert_eq!(vectors.get("cod")?, Some(vec![0.0, 1.0]));
//! assert_eq!(Search::direct(&vectors).similar("cat", 1)?[0].word, "dog");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod dictionary;
mod evaluate;
mod fasttext;
mod fields;
mod file;
mod index;
mod lists;
mod mapped;
mod search;
mod word2vec;

pub use evaluate::{AnalogyScore, Evaluation, Matching, evaluate};
pub(crate) use fasttext::{FastTextHeader, MAX_NGRAM, Ngrams, is_separator, write_fasttext};
pub use fasttext::{FastTextInfo, Prediction};
pub use file::{Format, Found, Info, Vectors};
pub(crate) use mapped::Mapped;
pub use search::{Neighbour, Search};
pub(crate) use word2vec::{write_row, write_word2vec};

/// The most dimensions that a vector may have.
pub const MAX_DIMENSIONS: usize = 1 << 16;

/// What is wrong with a file, worded to follow its name.
type Parsed<T> = Result<T, String>;
