//! The settings of a run that trains word vectors.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::recipe::{AnyRecipe, Kind, Settings};
use crate::error::{Error, Result};
use crate::models::{SubwordSettings, Word2vecSettings, Word2vecTraining};
use crate::text::TextSettings;

/// Every setting of a `word2vec` or `fasttext` run.
// As in `Recipe`, a key added later needs a serde default that changes nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct VectorRecipe {
    /// What is trained.
    pub kind: Kind,
    /// How text is cleaned.
    pub text: TextSettings,
    /// The model.
    pub model: Word2vecSettings,
    /// The character n-grams, which only `fasttext` has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subwords: Option<SubwordSettings>,
    /// How long and how fast it trains.
    pub train: Word2vecTraining,
}

impl VectorRecipe {
    /// The built-in recipe of this name, or else the TOML file at this path.
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        AnyRecipe::load_as(name.as_ref())
    }
}

impl Settings for VectorRecipe {
    const TRAINS: &str = "word vectors";

    fn of(recipe: AnyRecipe) -> Option<Self> {
        if let AnyRecipe::Vectors(recipe) = recipe { Some(recipe) } else { None }
    }

    fn check(&self) -> Result<()> {
        if self.kind != if self.subwords.is_some() { Kind::Fasttext } else { Kind::Word2vec } {
            return Err(Error::Usage(super::recipe::KIND_IS_FIXED.into()));
        }
        self.model.validate()?;
        self.subwords.as_ref().map_or(Ok(()), SubwordSettings::validate)?;
        self.train.validate()
    }

    fn epochs(&self) -> u64 {
        self.train.epochs
    }
}
