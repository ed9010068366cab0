//! Training and scoring on several devices. Rank 0 alone reads and writes files, and hands the others what they need.

use std::sync::atomic::AtomicBool;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{classifier, classifier_training, language_training, tensor_files};
use crate::backend::comm::{Job, Replicas};
use crate::backend::{Device, DeviceOptions};
use crate::error::{Error, Result};
use crate::nn::Parameters;
use crate::train::Checkpoint;

/// Opens the devices of all processes, in the precision of these options.
pub(super) type Open<'a> = &'a mut dyn FnMut(&DeviceOptions) -> Result<Vec<Device>>;

/// Runs `work` in the process of rank 0. If it ends without opening devices, the other processes are let go.
pub(super) fn lead<T>(job: &Job, work: impl FnOnce(Open) -> Result<T>) -> Result<T> {
    let mut has_called = false;
    let outcome = work(&mut |options| {
        has_called = true;
        job.announce(Some(options.precision)).and_then(|_| job.open(options))
    });
    if has_called { outcome } else { job.announce(None::<()>).and(outcome) }
}

/// What the other processes do meanwhile.
pub(super) fn follow(job: &Job, options: &DeviceOptions, stop: &AtomicBool) -> Result<()> {
    let work = |device: &Device| help(device, stop);
    let Some(precision) = job.announce(None)? else { return Ok(()) };
    job.replicate(job.open(&DeviceOptions { precision, ..options.clone() })?, work, work).map(drop)
}

/// As `--device` would name them.
pub(super) fn name_of(devices: &[Device]) -> String {
    devices.iter().map(Device::name).collect::<Vec<_>>().join(",").replace(",cuda:", ",")
}

/// What rank 0 has the other ranks help with.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Task {
    TrainLanguageModel,
    ScoreLanguageModel,
    TrainClassifier,
    ScoreClassifier,
}

/// Runs `work` as rank 0 on `devices`, while the other ranks do their part of the `task`.
pub(super) fn replicate<T>(
    (job, devices): (&Job, Vec<Device>),
    task: Task,
    stop: &AtomicBool,
    work: impl FnOnce(&Device) -> Result<T>,
) -> Result<T> {
    let lead = |device: &Device| share_value(device.replicas(), Some(task)).and_then(|_| work(device));
    job.replicate(devices, lead, |device| help(device, stop)).map(|result| result.expect("only the leader calls this"))
}

/// The part of a rank other than 0.
fn help(device: &Device, stop: &AtomicBool) -> Result<()> {
    match share_value(device.replicas(), None)? {
        Task::TrainLanguageModel => language_training::help_to_train(device, stop),
        Task::ScoreLanguageModel => language_training::help_to_score(device),
        Task::TrainClassifier => classifier_training::help_to_train(device, stop),
        Task::ScoreClassifier => classifier::help_to_score(device),
    }
}

/// The value of rank 0, which alone has one.
pub(super) fn share_value<T: Serialize + DeserializeOwned>(replicas: &Replicas, own: Option<T>) -> Result<T> {
    let sent = own.map(|own| serde_json::to_vec(&own).expect("settings are plain data"));
    serde_json::from_slice(&replicas.broadcast(sent.unwrap_or_default())?).map_err(unreadable)
}

/// Gives every replica the weights of rank 0.
pub(super) fn share_weights(parameters: &Parameters) -> Result<()> {
    let replicas = parameters.device().replicas();
    match (replicas.rank(), replicas.count()) {
        (_, 1) => Ok(()),
        (0, _) => {
            let weights = parameters.snapshot()?;
            replicas.broadcast(tensor_files::in_memory(|out| tensor_files::write_weights(out, &weights))).map(drop)
        }
        _ => parameters.restore(&tensor_files::decode_weights(&replicas.broadcast(Vec::new())?).map_err(unreadable)?),
    }
}

pub(super) fn share_checkpoint(replicas: &Replicas, own: Option<Checkpoint>) -> Result<Option<Checkpoint>> {
    let encode = |own| tensor_files::in_memory(|out| tensor_files::write_checkpoint(out, own));
    let sent = own.as_ref().filter(|_| replicas.count() > 1).map(encode);
    let bytes = replicas.broadcast(sent.unwrap_or_default())?;
    if replicas.rank() == 0 || bytes.is_empty() {
        return Ok(own);
    }
    tensor_files::decode_checkpoint(&bytes).map(Some).map_err(unreadable)
}

fn unreadable(problem: impl std::fmt::Display) -> Error {
    Error::Data(format!("cannot read what rank 0 has sent; is it the same refrain? {problem}"))
}
