//! A training run from its request to its result.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use super::records::Finished;
use super::setup::{Request, Role, Setup};
use super::{
    AnyRecipe, VectorEvent, bayes_training, classifier_training, language_training, replicas, vector_training,
};
use crate::backend::Device;
use crate::data::{Columns, ReadEvent};
use crate::error::{Error, Result};
use crate::train::{self, TrainSettings};

/// What is about to be trained.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan<'a> {
    /// The run's folder.
    pub run: &'a Path,
    /// What it learns from, for people.
    pub data: &'a str,
    /// The model, for people.
    pub model: &'a str,
    /// What it predicts, in the plural: tokens or texts.
    pub unit: &'static str,
    /// Its `train` settings as the recipe has them.
    pub asked: &'a TrainSettings,
    /// Its `train` settings, with `batch_per_device` worked into the batch size and the learning rate.
    pub settings: &'a TrainSettings,
    /// Where rank 0 trains.
    pub device: &'a Device,
    /// All devices of this process, as `--device` names them.
    pub devices: &'a str,
    /// How many values it trains.
    pub parameters: usize,
    /// The rows of a batch: fewer than `train.batch_size` if the data cannot fill them.
    pub rows: usize,
    /// The steps of an epoch.
    pub steps_per_epoch: u64,
    /// The steps of the whole run.
    pub steps: u64,
    /// The steps that were done before it was resumed.
    pub steps_done: u64,
}

impl Plan<'_> {
    /// The rows that each device should have for several devices to pay off, if it has fewer.
    pub fn rows_to_gain(&self) -> Option<usize> {
        // A GPU takes about as long for any number of rows up to its multiprocessors; a core wants a full tile.
        let (least, devices) = (if self.device.is_gpu() { 128 } else { 8 }, self.device.replicas().count());
        (devices > 1 && self.rows / devices < least).then_some(least)
    }
}

/// What [`train()`] is doing.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// It is reading the data.
    Reading(ReadEvent<'a>),
    /// The run's folder is ready and the first step is next.
    Started(&'a Plan<'a>),
    /// The training loop has done something.
    Training(train::Event<'a>),
    /// [`evaluate`](super::evaluate) has opened this device.
    Scoring(&'a Device),
    /// A run of word vectors has done something; it has no other events but reading.
    Vectors(VectorEvent<'a>),
}

/// How [`train()`] ended.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// The run's folder.
    pub run: PathBuf,
    /// `None` if it was told to stop; it can then be resumed.
    pub result: Option<Finished>,
}

/// Trains what `request` describes into a run folder. Once `stop` is set, it saves its state and returns.
///
/// Of several processes, only the leader hears events and gets a result.
pub fn train(request: &Request, stop: &AtomicBool, listen: &mut dyn FnMut(Event)) -> Result<Outcome> {
    train_as(request, Role::default(), stop, listen)
}

pub(super) fn train_as(
    request: &Request,
    role: Role,
    stop: &AtomicBool,
    listen: &mut dyn FnMut(Event),
) -> Result<Outcome> {
    if !request.job.is_leader() {
        return replicas::follow(&request.job, &request.device, stop).map(|()| Outcome::default());
    }
    replicas::lead(&request.job, |open| match AnyRecipe::load(&request.recipe)? {
        AnyRecipe::Classifier(base) => {
            classifier_training::train(Setup::new(request, role, *base)?, open, stop, listen)
        }
        AnyRecipe::Bayes(base) => bayes_training::train(request, role, base, listen),
        _ if request.columns != Columns::default() => {
            Err(Error::Usage("--text-column, --label-column and --labels are only for classifiers".into()))
        }
        AnyRecipe::Language(base) => language_training::train((request, role), base, open, stop, listen),
        AnyRecipe::Vectors(base) => vector_training::train(request, base, stop, listen),
    })
}
