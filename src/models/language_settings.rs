//! The settings of the language model.

use serde::{Deserialize, Serialize};

use crate::data::Predict;
use crate::error::{Result, check_setting};
use crate::ops::Cell;

/// Wider than any device can hold, so that what refuses a model is its need for memory.
const WIDEST: usize = u32::MAX as usize;

/// The shape of a [`LanguageModel`](super::LanguageModel), and how it is regularised.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LanguageSettings {
    /// The kind of recurrent cell.
    pub cell: Cell,
    /// The width of a token's vector.
    pub embedding: usize,
    /// Units per recurrent layer.
    pub hidden: usize,
    /// How many recurrent layers there are.
    pub layers: usize,
    /// Units of the relu layer before the output; 0 leaves it out.
    pub dense: usize,
    /// Tokens per training window.
    pub context: usize,
    /// Which positions of a window are predicted.
    pub predict: Predict,
    /// Dropout on the embedded tokens.
    pub input_dropout: f64,
    /// Dropout after each recurrent layer's norm.
    pub dropout: f64,
    /// Dropout on the hidden state inside the recurrence, with one mask for a whole window.
    pub recurrent_dropout: f64,
    /// Each gate has its own recurrent mask; otherwise they share one.
    pub mask_per_gate: bool,
    /// `input_dropout` and `dropout` keep one mask for a whole window.
    #[serde(default)]
    pub locked_dropout: bool,
    /// The chance that a step hides a token's whole vector, wherever it is read.
    #[serde(default)]
    pub embedding_dropout: f64,
    /// The chance that a step hides a recurrent weight, from all its rows alike.
    #[serde(default)]
    pub weight_drop: f64,
    /// The output layer's weight is the embedding. A linear layer leads up to it if the widths differ.
    #[serde(default)]
    pub tied: bool,
    /// Unless the embedding is tied, a step changes only the vectors of the tokens that it reads.
    #[serde(default)]
    pub sparse_embedding: bool,
    /// In training a target competes with a sample of this many tokens; 0 takes all. Scores always take all.
    #[serde(default)]
    pub candidates: usize,
}

impl LanguageSettings {
    /// Refuses values that are out of range.
    pub fn validate(&self) -> Result<()> {
        check_setting("model.embedding", self.embedding, 1..=WIDEST)?;
        check_setting("model.hidden", self.hidden, 1..=WIDEST)?;
        check_setting("model.layers", self.layers, 1..=100)?;
        check_setting("model.dense", self.dense, 0..=WIDEST)?;
        check_setting("model.context", self.context, 1..=1_000_000)?;
        check_setting("model.input_dropout", self.input_dropout, 0.0..=0.99)?;
        check_setting("model.dropout", self.dropout, 0.0..=0.99)?;
        check_setting("model.embedding_dropout", self.embedding_dropout, 0.0..=0.99)?;
        check_setting("model.weight_drop", self.weight_drop, 0.0..=0.99)?;
        if self.candidates != 0 {
            check_setting("model.candidates", self.candidates, 2..=WIDEST)?;
        }
        check_setting("model.recurrent_dropout", self.recurrent_dropout, 0.0..=0.99)
    }

    /// The width of what the recurrent layers, or the relu layer after them, give.
    pub(super) fn feature_width(&self) -> usize {
        if self.dense > 0 { self.dense } else { self.hidden }
    }

    /// The width of the output layer's input.
    pub(super) fn output_width(&self) -> usize {
        if self.tied { self.embedding } else { self.feature_width() }
    }
}
