//! The settings of runs that train classifiers.

use serde::{Deserialize, Serialize};

use super::recipe::{AnyRecipe, KIND_IS_FIXED, Kind, Settings};
use crate::data::{LabelledSplit, Source};
use crate::error::{Error, Result, check_setting};
use crate::models::{BalanceSettings, FeatureSettings, NetworkSettings, Pooling, WordSettings};
use crate::text::Cleaning;
use crate::train::{OptimizerSettings, Schedule, TrainSettings};

/// The word vectors that a model starts from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VectorSettings {
    /// A vector file, a `word2vec` or `fasttext` run, or a URL. If it is empty, vectors are learned from nothing.
    pub path: String,
    /// Whether the file's vectors are trained further.
    pub tune: bool,
}

impl VectorSettings {
    pub(super) fn source(&self) -> Option<Source> {
        (!self.path.is_empty()).then(|| std::ffi::OsString::from(&self.path).into())
    }
}

/// Every setting of a run that trains a classifier that is a network. Its kind decides which optional tables it has.
// As in `Recipe`, a key added later needs a serde default that changes nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ClassifierRecipe {
    /// What is trained.
    pub kind: Kind,
    /// How text is cleaned.
    #[serde(default)]
    pub text: Cleaning,
    /// How it is split.
    #[serde(default)]
    pub data: LabelledSplit,
    /// How the classes are evened out.
    pub balance: BalanceSettings,
    /// The n-grams that `bow-mlp` reads, or the linear path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub features: Option<FeatureSettings>,
    /// How words become vectors.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub words: Option<WordSettings>,
    /// Where those come from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vectors: Option<VectorSettings>,
    /// The layers.
    pub model: NetworkSettings,
    /// How long and how fast it trains.
    pub train: TrainSettings,
    /// The update rule.
    pub optimizer: OptimizerSettings,
    /// The course of the learning rate.
    pub schedule: Schedule,
}

impl ClassifierRecipe {
    /// What has a row in the network's table.
    pub(super) fn table_rows(&self, has_vector_file: bool) -> FeatureSettings {
        let of_words = self.words.as_ref().map(|words| words.pieces(has_vector_file));
        of_words.or(self.features.clone()).expect("a checked recipe has words or features")
    }

    pub(super) fn linear_path(&self) -> Option<&FeatureSettings> {
        self.features.as_ref().filter(|_| self.model.linear == Some(true))
    }
}

impl Settings for ClassifierRecipe {
    const TRAINS: &str = "a neural classifier";

    fn of(recipe: AnyRecipe) -> Option<Self> {
        if let AnyRecipe::Classifier(recipe) = recipe { Some(*recipe) } else { None }
    }

    fn check(&self) -> Result<()> {
        let Self { features, words, vectors, model, .. } = self;
        match (self.kind, model.cell.is_some(), features.is_some(), words.is_some(), vectors.is_some()) {
            (Kind::Classifier, true, true, true, true)
            | (Kind::EmbeddingMlp, false, false, true, true)
            | (Kind::BowMlp, false, true, false, false) => {}
            _ => return Err(Error::Usage(KIND_IS_FIXED.into())),
        }
        if model.cell.is_none() && words.as_ref().is_some_and(|words| words.pooling == Pooling::Last) {
            return Err(Error::Usage(
                "words.pooling is last, which needs recurrent layers; try mean or flatten".into(),
            ));
        }
        self.text.validate().and(self.data.validate()).and(self.balance.validate())?;
        features.iter().try_for_each(FeatureSettings::validate)?;
        words.iter().try_for_each(WordSettings::validate)?;
        model.validate().and(self.train.validate()).and(self.optimizer.validate()).and(self.schedule.validate())
    }

    fn epochs(&self) -> u64 {
        self.train.epochs
    }

    fn fixes_weights(key: &str) -> bool {
        let is_free = key.ends_with("dropout") || key == "model.linear" || key == "vectors.tune";
        !is_free && ["text.", "features.", "words.", "vectors.", "model."].iter().any(|table| key.starts_with(table))
    }
}

/// The `[model]` of naive Bayes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BayesSettings {
    /// What is added to each count; 0 picks the value that is most accurate on the validation part.
    pub alpha: f64,
}

/// The `[train]` of naive Bayes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BayesTraining {
    /// Decides the split.
    pub seed: u64,
}

/// Every setting of a `naive-bayes` run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct BayesRecipe {
    /// What is trained.
    pub kind: Kind,
    /// How text is cleaned.
    #[serde(default)]
    pub text: Cleaning,
    /// How it is split.
    #[serde(default)]
    pub data: LabelledSplit,
    /// The n-grams that are counted.
    pub features: FeatureSettings,
    /// The smoothing.
    pub model: BayesSettings,
    /// The seed.
    pub train: BayesTraining,
}

impl Settings for BayesRecipe {
    const TRAINS: &str = "a naive Bayes classifier";

    fn of(recipe: AnyRecipe) -> Option<Self> {
        if let AnyRecipe::Bayes(recipe) = recipe { Some(recipe) } else { None }
    }

    fn check(&self) -> Result<()> {
        if self.kind != Kind::NaiveBayes {
            return Err(Error::Usage(KIND_IS_FIXED.into()));
        }
        if self.model.alpha != 0.0 {
            check_setting("model.alpha", self.model.alpha, 1e-10..=1e6)?;
        }
        self.text.validate().and(self.data.validate()).and(self.features.validate())
    }

    fn epochs(&self) -> u64 {
        1
    }
}
