//! What the loop does about steps that are not finite.

use std::ops::Range;
use std::sync::atomic::AtomicBool;

use refrain::experiment::Recipe;
use refrain::nn::{Dense, Mode, Parameters};
use refrain::train::{Batch, Batches, Event, Field, Objective, Outcome, Progress, Totals, Trainer};
use refrain::{Device, Error, Result, Tensor};

const STEPS_PER_EPOCH: u64 = 100;

/// Learns to put out zero.
struct Line(Parameters, Dense);

impl Objective for Line {
    fn parameters(&self) -> &Parameters {
        &self.0
    }

    fn score(&self, fields: &[Tensor], _: &[Tensor], _: &Mode) -> Result<Outcome> {
        let losses = self.1.forward(&fields[0])?.square()?;
        Ok(Outcome { hits: Tensor::zeros(losses.device(), &[1])?, losses, state: Vec::new() })
    }
}

/// Its input is NaN at these steps.
struct Poisoned(Range<u64>);

impl Batches for Poisoned {
    fn per_epoch(&self) -> u64 {
        STEPS_PER_EPOCH
    }

    fn batch(&mut self, epoch: u64, index: u64) -> Result<Batch> {
        let input = if self.0.contains(&(epoch * STEPS_PER_EPOCH + index)) { f32::NAN } else { 1.0 };
        Ok(Batch { fields: vec![Field::new(&[1, 1], 0, vec![input])?], targets: 1, resets_state: true })
    }
}

/// The outcome of two epochs, and the step of each checkpoint.
fn train(poisoned: Range<u64>, valid_loss: f64) -> (Result<Progress>, Vec<u64>) {
    let mut parameters = Parameters::new(&Device::cpu().unwrap(), 0);
    let dense = Dense::new(parameters.scope("line"), 1, 1).unwrap();
    let (recipe, mut checkpoints) = (Recipe::load("char-lm").unwrap().with(&["train.epochs=2"]).unwrap(), Vec::new());
    let trainer = Trainer {
        objective: &Line(parameters, dense),
        batches: &mut Poisoned(poisoned),
        validate: &mut || Ok(Totals { loss: valid_loss, hits: 0.0, targets: 1 }),
        settings: &recipe.train,
        optimizer: recipe.optimizer,
        schedule: &recipe.schedule,
        stop: &AtomicBool::new(false),
        listen: &mut |event| {
            if let Event::Checkpoint(checkpoint) = event {
                checkpoints.push(checkpoint.progress.step);
            }
            Ok(())
        },
    };
    (trainer.run(None).map(|(_, progress)| progress), checkpoints)
}

#[test]
fn a_few_are_skipped_and_counted() {
    let first = train(10..13, 1.0).0.unwrap().history[0].train;
    assert_eq!((first.skipped, first.updates), (3, 97));
    assert!(first.totals.mean_loss().is_finite() && first.gradient_norm().is_finite());
}

#[test]
fn if_they_persist_training_stops_with_the_last_good_checkpoint() {
    let (outcome, checkpoints) = train(120..200, 1.0);
    assert!(matches!(outcome, Err(Error::Training(message)) if message.contains("diverged by step 170")));
    assert_eq!(checkpoints, [100]);
}

#[test]
fn an_epoch_whose_validation_is_not_finite_is_not_kept() {
    let (outcome, checkpoints) = train(0..0, f64::NAN);
    assert!(matches!(outcome, Err(Error::Training(_))) && checkpoints.is_empty());
}
