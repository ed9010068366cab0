//! Feeding windows of text to a language model.

use std::borrow::Cow;

use super::LanguageModel;
use crate::backend::comm::Replicas;
use crate::data::{Ids, Window, Windows};
use crate::error::Result;
use crate::ops::IGNORED_TARGET;
use crate::train::{Batch, Batches, Evaluator, Field, Objective, Share, Totals};

impl Batches for Windows<'_> {
    fn per_epoch(&self) -> u64 {
        self.count() as u64
    }

    fn batch(&mut self, epoch: u64, index: u64) -> Result<Batch> {
        let window = self.window(epoch, index as usize);
        let scored = window.targets.iter().filter(|&&target| target != IGNORED_TARGET).count();
        into_batch(window, scored)
    }

    fn share(&mut self, epoch: u64, index: u64, replicas: &Replicas) -> Result<Share<'static>> {
        let Some(scored) = self.scored(index as usize) else {
            return Share::of(Cow::Owned(self.batch(epoch, index)?), replicas);
        };
        let [_, rows] = self.shape();
        let own = self.rows_of_window(epoch, index as usize, replicas.own_rows(rows));
        Ok(Share { own: Cow::Owned(into_batch(own, scored)?), rows })
    }
}

fn into_batch(Window { steps, rows, inputs, targets, lengths, continues }: Window, scored: usize) -> Result<Batch> {
    let inputs = Field::new(&[steps, rows], 1, inputs)?;
    let fields = match lengths {
        Some(lengths) => vec![inputs, Field::new(&[rows], 0, targets)?, Field::new(&[rows], 0, lengths)?],
        None => vec![inputs, Field::new(&[steps, rows], 1, targets)?],
    };
    Ok(Batch { fields, targets: scored, resets_state: !continues })
}

impl LanguageModel {
    /// Scores the prediction of each of `tokens` once. `start` is the token that is taken to precede them.
    pub fn evaluate<'a>(&self, tokens: impl Into<Ids<'a>>, start: u32) -> Result<Totals> {
        let settings = self.settings();
        let mut windows = Windows::for_evaluation((tokens, start), settings.predict, settings.context);
        let device = self.parameters().device();
        let [steps, rows] = windows.shape();
        let own_shape = [steps, device.replicas().own_rows(rows).len().max(1)];
        device.ensure_room(settings.evaluation_bytes(device, self.tokens(), own_shape))?;
        let (mut evaluator, mut totals) = (Evaluator::new(self)?, Totals::default());
        for index in 0..windows.per_epoch() {
            totals += evaluator.score(&windows.batch(0, index)?)?;
        }
        Ok(totals)
    }
}
