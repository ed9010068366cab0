//! Training word vectors by negative sampling: word2vec, and fastText, which adds character n-grams.

mod corpus;
mod examples;
mod model;
mod settings;

pub use corpus::{Corpus, CorpusBuilder};
pub use model::{Word2vec, Word2vecProgress};
pub use settings::{Architecture, SubwordSettings, Word2vecSettings, Word2vecTraining};
