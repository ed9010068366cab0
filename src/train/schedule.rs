//! The learning rate over a run.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

use crate::error::{Result, check_setting};

/// How the learning rate falls after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decay {
    /// It stays.
    Constant,
    /// Along half a cosine that ends with the run.
    Cosine,
    /// By a factor whenever the validation loss has stopped improving.
    Plateau,
}

/// The learning rate at each step, as a share of its peak.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Schedule {
    /// The rate rises evenly over this many steps, or over a fifth of the run if that is less.
    pub warmup_steps: u64,
    /// How it falls.
    pub decay: Decay,
    /// The share below which it does not fall.
    pub floor: f64,
    /// For [`Decay::Plateau`]: the epochs in a row without a better validation loss that lower the rate.
    pub plateau_epochs: usize,
    /// For [`Decay::Plateau`]: the factor on the rate each time.
    pub plateau_factor: f64,
}

impl Schedule {
    /// Refuses values that are out of range.
    pub fn validate(&self) -> Result<()> {
        check_setting("schedule.floor", self.floor, 0.0..=1.0)?;
        check_setting("schedule.plateau_epochs", self.plateau_epochs, 1..=1000)?;
        check_setting("schedule.plateau_factor", self.plateau_factor, 0.001..=1.0)
    }

    /// The share at `step` out of `steps`, counted from 0, given the validation losses of the epochs before it.
    pub fn share(&self, step: u64, steps: u64, valid_losses: impl Iterator<Item = f64>) -> f64 {
        let warmup = self.warmup_steps.min(steps / 5);
        if step < warmup {
            return (step + 1) as f64 / warmup as f64;
        }
        match self.decay {
            Decay::Constant => 1.0,
            Decay::Cosine => {
                let done = (step - warmup) as f64 / (steps - warmup).max(1) as f64;
                self.floor + (1.0 - self.floor) * 0.5 * (1.0 + (PI * done).cos())
            }
            Decay::Plateau => self.plateau_factor.powi(self.plateaus(valid_losses)).max(self.floor),
        }
    }

    fn plateaus(&self, valid_losses: impl Iterator<Item = f64>) -> i32 {
        let (mut best, mut waited, mut plateaus) = (f64::INFINITY, 0, 0);
        for loss in valid_losses {
            waited = if loss < best { 0 } else { waited + 1 };
            best = best.min(loss);
            if waited == self.plateau_epochs {
                (waited, plateaus) = (0, plateaus + 1);
            }
        }
        plateaus
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(decay: Decay) -> Schedule {
        Schedule { warmup_steps: 10, decay, floor: 0.2, plateau_epochs: 2, plateau_factor: 0.5 }
    }

    #[test]
    fn cosine_rises_then_falls_to_its_floor() {
        for (step, share) in [(0, 0.1), (9, 1.0), (10, 1.0), (60, 0.6), (110, 0.2)] {
            approx::assert_relative_eq!(schedule(Decay::Cosine).share(step, 110, [].into_iter()), share);
        }
    }

    #[test]
    fn a_short_run_is_not_all_warm_up() {
        assert_eq!([0, 1, 2].map(|step| schedule(Decay::Constant).share(step, 10, [].into_iter())), [0.5, 1.0, 1.0]);
    }

    #[test]
    fn each_plateau_lowers_the_rate_once() {
        let losses = [3.0, 2.0, 2.0, 2.5, 2.1, 1.0, 1.1, 1.2, 1.3, 1.4];
        let share = |epochs| schedule(Decay::Plateau).share(50, 100, losses.into_iter().take(epochs));
        assert_eq!([3, 4, 7, 8, 10].map(share), [1.0, 0.5, 0.5, 0.25, 0.2]);
    }
}
