//! What a word-vector model is, and how it trains.

use serde::{Deserialize, Serialize};

use crate::error::{Result, check_setting};
use crate::vectors::{MAX_DIMENSIONS, MAX_NGRAM, Ngrams};

/// What is predicted from what.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Architecture {
    /// A word from each single word near it.
    #[serde(alias = "skipgram")]
    SkipGram,
    /// A word from the mean of the words near it.
    Cbow,
}

/// The model and its examples.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Word2vecSettings {
    /// What is predicted from what.
    pub architecture: Architecture,
    /// The length of a vector.
    pub dimensions: usize,
    /// The most words on each side that count as near; each word draws its own reach, from 1 to this.
    pub window: usize,
    /// The noise words that each true one is told from.
    pub negatives: usize,
    /// Noise is drawn in proportion to a word's count to this power.
    pub noise_power: f64,
    /// Rarer words are dropped.
    pub min_count: u64,
    /// Words that make up more than about this share of the text are thinned out; 0 keeps them all.
    pub subsample: f64,
}

impl Word2vecSettings {
    /// Refuses values that are out of range.
    pub fn validate(&self) -> Result<()> {
        check_setting("model.dimensions", self.dimensions, 1..=MAX_DIMENSIONS)?;
        check_setting("model.window", self.window, 1..=1000)?;
        check_setting("model.negatives", self.negatives, 1..=1000)?;
        check_setting("model.noise_power", self.noise_power, -1.0..=1.0)?;
        check_setting("model.min_count", self.min_count, 1..=i32::MAX as u64)?;
        check_setting("model.subsample", self.subsample, 0.0..=1.0)
    }
}

/// The character n-grams of a fastText model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SubwordSettings {
    /// The fewest characters, counting the `<` and `>` around a word.
    pub shortest: usize,
    /// The most.
    pub longest: usize,
    /// How many rows the n-grams are hashed into.
    pub buckets: u32,
}

impl SubwordSettings {
    /// Refuses values that are out of range.
    pub fn validate(&self) -> Result<()> {
        check_setting("subwords.shortest", self.shortest, 1..=MAX_NGRAM)?;
        check_setting("subwords.longest", self.longest, self.shortest..=MAX_NGRAM)?;
        check_setting("subwords.buckets", self.buckets, 1..=100_000_000)
    }

    pub(super) fn ngrams(&self) -> Ngrams {
        Ngrams { shortest: self.shortest, longest: self.longest, buckets: self.buckets }
    }
}

/// How long and how fast to train.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Word2vecTraining {
    /// Passes over the text.
    pub epochs: u64,
    /// The first learning rate, which falls in a line to zero.
    pub learning_rate: f64,
    /// Decides the first vectors, the order of the text and all sampling.
    pub seed: u64,
}

impl Word2vecTraining {
    /// Refuses values that are out of range.
    pub fn validate(&self) -> Result<()> {
        check_setting("train.epochs", self.epochs, 1..=100_000)?;
        check_setting("train.learning_rate", self.learning_rate, 1e-9..=100.0)
    }
}
