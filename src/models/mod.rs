//! Models: data in, predictions out.

pub(crate) mod classifier;
mod generate;
mod language;
mod language_data;
mod language_ends;
mod language_settings;
mod memory;
mod sampling;
mod word2vec;

pub use classifier::{
    Activation, BalanceMethod, BalanceSettings, ClassScores, FeatureSettings, LabelScores, NamedPrediction,
    NetworkSettings, Pooling, Prediction, Weighting, WordSettings,
};
pub use generate::Continuation;
pub use language::LanguageModel;
pub use language_settings::LanguageSettings;
pub use sampling::{Sampler, Sampling};
pub use word2vec::{
    Architecture, Corpus, CorpusBuilder, SubwordSettings, Word2vec, Word2vecProgress, Word2vecSettings,
    Word2vecTraining,
};
