//! The JSON records of a run folder. Later versions may add fields, with defaults, but never change one.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::origin::Origin;
use crate::backend::Precision;
use crate::data::{Columns, Ids, Parts, Source};
use crate::error::{Error, Result};
use crate::models::ClassScores;
use crate::train::{Ending, EpochRecord, Totals};

/// Raised only for a change that this version would misread.
pub(super) const FORMAT: u64 = 1;

/// How a run was started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub format: u64,
    /// The version of refrain.
    pub refrain: String,
    /// The built-in recipe's name, or the recipe file's path.
    pub recipe: String,
    pub precision: Precision,
    /// `None` for a part that was cut from the training source.
    pub sources: Parts<Option<Source>>,
    pub encoding: Option<String>,
    #[serde(default)]
    pub columns: Columns,
    /// Of each part after cleaning.
    pub sha256: Parts<String>,
    /// The run whose weights this one started from.
    pub init: Option<PathBuf>,
    /// How many devices it started on. They fix what `train.batch_per_device` means, wherever it is resumed.
    #[serde(default = "one")]
    pub devices: usize,
    #[serde(default)]
    pub origin: Origin,
}

fn one() -> usize {
    1
}

/// How well a model predicts some data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scores {
    /// The mean cross-entropy, in nats.
    pub loss: f64,
    /// The share of predictions whose likeliest token was right.
    pub accuracy: f64,
    /// `e` to the power of the loss.
    pub perplexity: f64,
    /// How many tokens were scored.
    pub tokens: u64,
    /// How many of those the vocabulary lacks.
    pub unknown_tokens: u64,
}

impl Scores {
    pub(super) fn of(totals: Totals, tokens: Ids) -> Result<Self> {
        let loss = totals.mean_loss();
        if !loss.is_finite() {
            return Err(Error::Data("the loss is not finite: there is no text, or the weights are unusable".into()));
        }
        Ok(Self {
            loss,
            accuracy: totals.accuracy(),
            // JSON has no infinity.
            perplexity: loss.exp().min(f64::MAX),
            tokens: totals.targets,
            unknown_tokens: (0..tokens.len()).filter(|&at| tokens.at(at) == crate::text::Vocabulary::UNKNOWN).count()
                as u64,
        })
    }
}

/// What a finished run achieved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunResult<S = Scores> {
    /// The devices that it ended on, as `--device` names them; among several processes, those of the first.
    pub device: String,
    /// How many there were, in all processes.
    #[serde(default = "one")]
    pub devices: usize,
    /// The arithmetic that it used.
    pub precision: Precision,
    /// The time spent in training and validation, over all resumptions.
    pub seconds: f64,
    /// Why it ended.
    pub ending: Ending,
    /// The epochs done.
    pub epochs: u64,
    /// The steps done.
    pub steps: u64,
    /// The epoch whose weights were kept and scored.
    pub best_epoch: u64,
    /// The scores on the validation part.
    pub valid: S,
    /// The scores on the test part.
    pub test: S,
}

/// One line of `metrics.jsonl`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct EpochMetrics {
    /// The epoch's number, from 1.
    pub epoch: u64,
    /// The steps done by its end.
    pub step: u64,
    /// The mean loss of its steps, with dropout on.
    pub train_loss: f64,
    /// Their accuracy.
    pub train_accuracy: f64,
    /// The loss on the validation part after them.
    pub valid_loss: f64,
    /// The accuracy there.
    pub valid_accuracy: f64,
    /// The mean norm of the gradients, before clipping.
    pub gradient_norm: f64,
    /// The learning rate of the last step.
    pub learning_rate: f32,
    /// Tokens predicted, or texts labelled, per second of training.
    pub tokens_per_second: f64,
    /// Steps skipped for non-finite gradients.
    pub skipped_steps: u64,
    /// The time that the steps took.
    pub seconds: f64,
}

impl From<&EpochRecord> for EpochMetrics {
    fn from(&EpochRecord { epoch, step, train, valid }: &EpochRecord) -> Self {
        Self {
            epoch,
            step,
            train_loss: train.totals.mean_loss(),
            train_accuracy: train.totals.accuracy(),
            valid_loss: valid.mean_loss(),
            valid_accuracy: valid.accuracy(),
            gradient_norm: train.gradient_norm(),
            learning_rate: train.learning_rate,
            tokens_per_second: train.targets_per_second(),
            skipped_steps: train.skipped,
            seconds: train.seconds,
        }
    }
}

/// What a finished run of any kind achieved.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Finished {
    /// It trained a language model.
    Language(RunResult),
    /// It trained a classifier that is a network.
    Classifier(RunResult<ClassScores>),
    /// It trained a naive Bayes classifier.
    Bayes(BayesResult),
    /// It trained word vectors.
    Vectors(VectorResult),
}

/// What a finished naive Bayes run achieved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BayesResult {
    /// Always `cpu`.
    pub device: String,
    /// The time from reading the data to the scores.
    pub seconds: f64,
    /// How many n-grams it knows.
    pub features: usize,
    /// What was added to each count.
    pub alpha: f64,
    /// The scores on the validation part.
    pub valid: ClassScores,
    /// The scores on the test part.
    pub test: ClassScores,
}

/// What a finished run of word vectors achieved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VectorResult {
    /// Always `cpu`.
    pub device: String,
    /// The time spent in the epochs, over all resumptions.
    pub seconds: f64,
    /// The epochs done.
    pub epochs: u64,
    /// The length of the text in words.
    pub tokens: u64,
    /// How many words have a vector.
    pub words: usize,
    /// The loss in the last epoch.
    pub train_loss: f64,
    // Null, as nothing is held out.
    pub(super) valid: (),
    pub(super) test: (),
}

/// One line of `metrics.jsonl` in a run of word vectors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VectorEpoch {
    /// The epoch's number, from 1.
    pub epoch: u64,
    /// The mean loss of a prediction with its noise words, in nats.
    pub train_loss: f64,
    /// Words of the text per second, the dropped ones included.
    pub tokens_per_second: f64,
    /// The time that it took.
    pub seconds: f64,
}
