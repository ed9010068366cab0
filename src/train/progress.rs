//! How far training has come, and all that is needed to go on from there.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{OptimizerState, StepReport, Totals};
use crate::nn::Snapshot;

/// Sums over the steps of an epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EpochSums {
    /// The scores of the steps that changed the weights.
    pub totals: Totals,
    /// How many did.
    pub updates: u64,
    /// How many were skipped for non-finite gradients.
    pub skipped: u64,
    /// The sum of the updates' gradient norms.
    pub gradient_norms: f64,
    /// The learning rate of the latest step.
    pub learning_rate: f32,
    /// The time that the steps took.
    pub seconds: f64,
}

impl EpochSums {
    pub(super) fn add(&mut self, report: &StepReport) {
        self.learning_rate = report.learning_rate;
        if report.skipped_in_a_row > 0 {
            self.skipped += 1;
            return;
        }
        self.totals += report.totals;
        self.updates += 1;
        self.gradient_norms += f64::from(report.gradient_norm);
    }

    /// The mean norm of the gradients, before clipping.
    pub fn gradient_norm(&self) -> f64 {
        self.gradient_norms / self.updates as f64
    }

    /// Predictions learned from per second.
    pub fn targets_per_second(&self) -> f64 {
        self.totals.targets as f64 / self.seconds
    }
}

/// A finished epoch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EpochRecord {
    /// Its number, from 1.
    pub epoch: u64,
    /// The steps done by its end.
    pub step: u64,
    /// Its training steps.
    pub train: EpochSums,
    /// The scores on the validation part after them.
    pub valid: Totals,
}

/// The course of a run so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The steps done.
    pub step: u64,
    /// The time spent, validation included.
    pub seconds: f64,
    /// The epoch under way.
    pub current: EpochSums,
    /// The finished epochs.
    pub history: Vec<EpochRecord>,
}

impl Progress {
    /// The first epoch with the lowest validation loss.
    pub fn best(&self) -> Option<&EpochRecord> {
        self.history.iter().min_by(|a, b| a.valid.mean_loss().total_cmp(&b.valid.mean_loss()))
    }

    /// How many epochs have ended since the best one.
    pub fn epochs_since_best(&self) -> u64 {
        self.best().map_or(0, |best| (self.history.len() as u64).saturating_sub(best.epoch))
    }
}

/// The whole state of training between two steps, on the host.
#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint {
    /// The course of the run.
    pub progress: Progress,
    /// The latest weights.
    pub weights: Arc<Snapshot>,
    /// The weights of the best epoch, or the latest ones while no epoch has ended.
    pub best_weights: Arc<Snapshot>,
    /// The running average of the weights; empty if none is kept.
    pub average: Snapshot,
    /// The optimizer's memory.
    pub optimizer: OptimizerState,
    /// The state that the rows carry into the next batch.
    pub carried_state: Vec<Vec<f32>>,
}
