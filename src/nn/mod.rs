//! Layers and their named parameters. Names, shapes and initial distributions are PyTorch's.

mod layers;
mod parameters;
mod pytorch;
mod recurrent;

pub(crate) use layers::NORM_EPSILON;
pub use layers::{BatchNorm, Dense, Dropout, Embedding, LayerNorm};
pub use parameters::{Init, Parameters, Scope, Snapshot};
pub(crate) use pytorch::StateDict;
pub(crate) use recurrent::parameter_names;
pub use recurrent::{Recurrent, RecurrentInput, RecurrentSettings, TokenTables};

use crate::backend::Device;
use crate::error::Result;
use crate::ops::Noise;

/// Tells layers whether they are training, and with which random numbers.
#[derive(Clone, Debug)]
pub enum Mode {
    /// Dropout is on, and batch norm uses and tracks the batch's moments.
    Training(Noise),
    /// Results are deterministic and independent of the rest of the batch.
    Inference,
}

impl Mode {
    /// The mode for training step number `step`.
    pub fn training(device: &Device, seed: u64, step: u64) -> Result<Self> {
        Noise::new(device, seed, step).map(Self::Training)
    }

    fn noise(&self, layer: u64) -> Option<Noise> {
        match self {
            Self::Training(noise) => Some(noise.for_layer(layer)),
            Self::Inference => None,
        }
    }
}
