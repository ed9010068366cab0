//! The settings of the classifiers that are networks.

use serde::{Deserialize, Serialize};

use super::features::{FeatureSettings, Weighting, check_lengths};
use crate::error::{Result, check_setting};
use crate::ops::Cell;

const WIDEST: usize = 1 << 20;

/// The function between dense layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "they are named after their functions")]
pub enum Activation {
    Relu,
    Tanh,
    Sigmoid,
}

/// How the vectors of a text's words become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pooling {
    /// The final state of each direction; only after recurrent layers.
    Last,
    /// Their mean.
    Mean,
    /// The largest of each value, or 0 if that is larger.
    Max,
    /// All of them side by side, filled up with zeros to `words.max_tokens`.
    Flatten,
}

/// How a text becomes a sequence of vectors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WordSettings {
    /// The network reads this many words of a text at most, from its start.
    pub max_tokens: usize,
    /// The width of a learned vector. A vector file has its own.
    pub embedding: usize,
    /// The shortest character n-gram that adds to a word's learned vector.
    pub min_characters: usize,
    /// The longest; 0 leaves them out.
    pub max_characters: usize,
    /// A word or n-gram in fewer training texts than this has no row in the model.
    pub min_count: u32,
    /// Only this many of the commonest have one; 0 sets no limit.
    pub most: usize,
    /// Dropout on the words' vectors.
    pub dropout: f64,
    /// How the words' vectors, or the last recurrent layer's, become one.
    pub pooling: Pooling,
}

impl WordSettings {
    /// Refuses values that are out of range.
    pub fn validate(&self) -> Result<()> {
        check_setting("words.max_tokens", self.max_tokens, 1..=100_000)?;
        check_setting("words.embedding", self.embedding, 1..=WIDEST)?;
        check_lengths("words", "characters", [self.min_characters, self.max_characters])?;
        check_setting("words.min_count", self.min_count, 1..=u32::MAX)?;
        check_setting("words.dropout", self.dropout, 0.0..=0.99)
    }

    /// What has a row in the table. A vector file brings its own subwords.
    pub(crate) fn pieces(&self, has_vector_file: bool) -> FeatureSettings {
        let &Self { min_characters, min_count, most, .. } = self;
        let (max_characters, weighting) = (if has_vector_file { 0 } else { self.max_characters }, Weighting::Count);
        FeatureSettings { min_words: 1, max_words: 1, min_characters, max_characters, min_count, most, weighting }
    }
}

/// The layers of a classifier. The optional settings are those that only a recurrent one has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NetworkSettings {
    /// The kind of recurrent cell.
    pub cell: Option<Cell>,
    /// Units per recurrent layer and direction, or without a cell, per dense layer.
    pub hidden: usize,
    /// How many of those layers there are.
    pub layers: usize,
    /// Whether each recurrent layer also reads the text backwards.
    pub bidirectional: Option<bool>,
    /// Dropout on the hidden state inside the recurrence, with one mask a gate for a whole text.
    pub recurrent_dropout: Option<f64>,
    /// Units of a dense layer after the recurrent ones; 0 leaves it out.
    pub dense: Option<usize>,
    /// The function after each dense layer.
    pub activation: Activation,
    /// Whether batch norm comes before that function, or before the output if there is no dense layer.
    pub batch_norm: bool,
    /// Dropout after each recurrent or dense layer.
    pub dropout: f64,
    /// Dropout on whole entries of the input: n-grams, or the pieces of words.
    pub feature_dropout: f64,
    /// Whether a linear model of the `[features]` joins the network.
    pub linear: Option<bool>,
}

impl NetworkSettings {
    /// Refuses values that are out of range.
    pub fn validate(&self) -> Result<()> {
        check_setting("model.hidden", self.hidden, 1..=WIDEST)?;
        check_setting("model.layers", self.layers, 1..=100)?;
        check_setting("model.recurrent_dropout", self.recurrent_dropout.unwrap_or_default(), 0.0..=0.99)?;
        check_setting("model.dense", self.dense.unwrap_or_default(), 0..=WIDEST)?;
        check_setting("model.dropout", self.dropout, 0.0..=0.99)?;
        check_setting("model.feature_dropout", self.feature_dropout, 0.0..=0.99)
    }

    pub(crate) fn dense_widths(&self) -> Vec<usize> {
        match self.cell {
            Some(_) => self.dense.filter(|&units| units > 0).into_iter().collect(),
            None => vec![self.hidden; self.layers],
        }
    }
}
