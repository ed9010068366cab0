//! Text classifiers: naive Bayes, networks over words or bags of n-grams, and a linear path that can join them.

mod balance;
mod batches;
mod bayes;
mod features;
mod inputs;
mod linear;
mod mixture;
mod network;
mod scores;
mod settings;
mod sparse;
mod svm;
mod values;

pub(crate) use balance::Examples;
pub use balance::{BalanceMethod, BalanceSettings};
pub(crate) use batches::{Lessons, logits};
pub(crate) use bayes::fit_bayes;
pub(crate) use features::Features;
pub use features::{FeatureSettings, Weighting};
pub(crate) use inputs::{Encoder, Inputs, MOST_PIECES};
pub(crate) use linear::{Linear, fit_linear_path};
pub(crate) use mixture::HeldOut;
pub(crate) use network::{Network, NetworkShape};
pub(crate) use scores::Logits;
pub use scores::{ClassScores, LabelScores, NamedPrediction, Prediction};
pub use settings::{Activation, NetworkSettings, Pooling, WordSettings};
pub(crate) use values::Values;
