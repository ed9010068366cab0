//! Cutting token ids into batches for a language model. Nothing is cut until it is asked for.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Ids;
use crate::ops::IGNORED_TARGET;
use crate::rng::{self, Rng};

/// In evaluation, a stream reads this many tokens of the one before it, unscored, to build up its state.
const WARM_UP: usize = 128;
/// Evaluation streams are at least this long, so that warming up costs little.
const SHORTEST_STREAM: usize = 1024;
const MOST_EVALUATION_ROWS: usize = 64;
const EVALUATION_STEPS: usize = 128;
/// The order of more windows than this is worked out for each, and not stored.
const MOST_SHUFFLED: usize = 1 << 24;

/// Which positions of a window a language model predicts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Predict {
    /// The next token at every position. Each row goes on where it ended in the batch before, with its state.
    Every,
    /// Only the token after the window, from zero state. There is a window for every token.
    Last,
}

/// One batch of token ids. Time is the first axis.
#[derive(Clone, Debug)]
pub struct Window {
    /// Positions per row.
    pub steps: usize,
    /// Sequences side by side.
    pub rows: usize,
    /// `[steps, rows]`
    pub inputs: Vec<u32>,
    /// `[steps, rows]`, or `[rows]` for [`Predict::Last`]. Padding is [`IGNORED_TARGET`].
    pub targets: Vec<u32>,
    /// For [`Predict::Last`], the real steps of each row.
    pub lengths: Option<Vec<u32>>,
    /// Whether the rows go on from those of the batch before.
    pub continues: bool,
}

#[derive(Debug)]
enum Plan {
    /// Streams evenly spaced on a ring of the text, which turns by a random offset each epoch.
    Ring(Rng),
    /// Streams that start `stride` apart and overlap by their warm-up.
    Overlapping { stride: usize },
    /// One window per token, in an order drawn for each epoch. `order` is that of `epoch`.
    Shuffled { rng: Rng, epoch: Option<u64>, order: Vec<u32> },
    /// The same, for a long text.
    Permuted(Rng),
    /// One window per token.
    InOrder,
}

/// The batches of one pass over a text. A batch depends only on its epoch and index.
#[derive(Debug)]
pub struct Windows<'a> {
    tokens: Ids<'a>,
    start: u32,
    steps: usize,
    rows: usize,
    count: usize,
    plan: Plan,
}

impl<'a> Windows<'a> {
    /// Batches of at most `rows` windows, in which every token is a target at least once an epoch.
    /// `start` is the token that is taken to precede the text.
    pub fn for_training(
        (tokens, start): (impl Into<Ids<'a>>, u32),
        predict: Predict,
        [context, rows]: [usize; 2],
        seed: u64,
    ) -> Self {
        let (tokens, steps, rng) = (tokens.into(), context.max(1), Rng::new(seed).fork(rng::label("windows")));
        let (windows, plan) = match predict {
            Predict::Every => (tokens.len().div_ceil(steps), Plan::Ring(rng)),
            Predict::Last if tokens.len() > MOST_SHUFFLED => (tokens.len(), Plan::Permuted(rng)),
            Predict::Last => (tokens.len(), Plan::Shuffled { rng, epoch: None, order: Vec::new() }),
        };
        let rows = rows.min(windows).max(1);
        Self { tokens, start, steps, rows, count: windows.div_ceil(rows), plan }
    }

    /// Batches in which every token is a target exactly once.
    pub fn for_evaluation((tokens, start): (impl Into<Ids<'a>>, u32), predict: Predict, context: usize) -> Self {
        let tokens = tokens.into();
        let len = tokens.len();
        if predict == Predict::Last {
            let rows = len.clamp(1, MOST_EVALUATION_ROWS);
            return Self { tokens, start, steps: context.max(1), rows, count: len.div_ceil(rows), plan: Plan::InOrder };
        }
        let rows = 1 << (len / SHORTEST_STREAM).clamp(1, MOST_EVALUATION_ROWS).ilog2();
        let stride = len.saturating_sub(WARM_UP).div_ceil(rows);
        let stream = len.min(WARM_UP + stride);
        let count = stream.div_ceil(EVALUATION_STEPS);
        let steps = stream.div_ceil(count.max(1));
        Self { tokens, start, steps, rows, count, plan: Plan::Overlapping { stride } }
    }

    /// How many batches make one pass.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The steps and rows of every batch.
    pub fn shape(&self) -> [usize; 2] {
        [self.steps, self.rows]
    }

    /// Batch number `index` of `epoch`, both from 0.
    ///
    /// # Panics
    /// If `index` is not below [`count`](Self::count).
    pub fn window(&mut self, epoch: u64, index: usize) -> Window {
        self.rows_of_window(epoch, index, 0..self.rows)
    }

    /// How many targets batch `index` scores; `None` if only the batch itself can tell.
    pub fn scored(&self, index: usize) -> Option<usize> {
        match self.plan {
            Plan::Ring(_) => Some(self.steps * self.rows),
            Plan::Overlapping { .. } => None,
            Plan::Shuffled { .. } | Plan::Permuted(_) | Plan::InOrder => {
                Some(self.rows.min(self.tokens.len() - index * self.rows))
            }
        }
    }

    /// As [`window`](Self::window), but it cuts only the rows in `own`.
    pub fn rows_of_window(&mut self, epoch: u64, index: usize, own: Range<usize>) -> Window {
        assert!(index < self.count, "there is no batch {index} among {}", self.count);
        let (len, rows) = (self.tokens.len(), self.rows);
        if let Plan::Shuffled { rng, epoch: drawn_for, order } = &mut self.plan
            && drawn_for.replace(epoch) != Some(epoch)
        {
            order.clear();
            order.extend(0..len as u32);
            rng.fork(epoch).shuffle(order);
        }
        let first = (index * rows + own.start).min(len);
        match &self.plan {
            Plan::Ring(rng) => {
                let offset = rng.fork(epoch).below(len);
                self.streams(index, own, |row, at| ((offset + row * len / rows + at) % len, true))
            }
            Plan::Overlapping { stride } => self.streams(index, own, |row, at| {
                let position = row * stride + at;
                let is_own = (row == 0 || at >= WARM_UP) && at < WARM_UP + stride && position < len;
                (position.min(len - 1), is_own)
            }),
            Plan::Shuffled { order, .. } => self.contexts(own.len(), order[first..].iter().map(|&at| at as usize)),
            Plan::Permuted(rng) => self.contexts(own.len(), (first..len).map(|at| rng.fork(epoch).permuted(at, len))),
            Plan::InOrder => self.contexts(own.len(), first..len),
        }
    }

    fn before(&self, position: usize) -> u32 {
        position.checked_sub(1).map_or(self.start, |previous| self.tokens.at(previous))
    }

    /// `place` maps a row and a step of its stream to a target's position, and says whether it is scored.
    fn streams(&self, index: usize, own: Range<usize>, place: impl Fn(usize, usize) -> (usize, bool)) -> Window {
        let (steps, rows) = (self.steps, own.len());
        let (mut inputs, mut targets) = (Vec::with_capacity(steps * rows), Vec::with_capacity(steps * rows));
        for at in index * steps..(index + 1) * steps {
            for row in own.clone() {
                let (position, scored) = place(row, at);
                inputs.push(self.before(position));
                targets.push(if scored { self.tokens.at(position) } else { IGNORED_TARGET });
            }
        }
        Window { steps, rows, inputs, targets, lengths: None, continues: index > 0 }
    }

    /// A row for each of the first `positions`, with the tokens that lead up to it.
    fn contexts(&self, rows: usize, positions: impl Iterator<Item = usize>) -> Window {
        let steps = self.steps;
        let (mut inputs, mut targets) = (vec![self.start; steps * rows], vec![IGNORED_TARGET; rows]);
        let mut lengths = vec![0; rows];
        for (row, position) in positions.take(rows).enumerate() {
            let first = (position + 1).saturating_sub(steps);
            (first..=position).enumerate().for_each(|(step, at)| inputs[step * rows + row] = self.before(at));
            (targets[row], lengths[row]) = (self.tokens.at(position), (position + 1 - first) as u32);
        }
        Window { steps, rows, inputs, targets, lengths: Some(lengths), continues: false }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Token `n` follows token `n - 1`, and 0 is the start.
    fn counting(len: usize) -> Vec<u32> {
        (1..=len as u32).collect()
    }

    /// The sorted targets of a pass, each checked against the inputs that lead up to it.
    fn targets_of(mut windows: Windows, epoch: u64) -> Vec<u32> {
        let mut all = Vec::new();
        for index in 0..windows.count() {
            let Window { steps, rows, inputs, targets, lengths, .. } = windows.window(epoch, index);
            for (at, &target) in targets.iter().enumerate().filter(|&(_, &target)| target != IGNORED_TARGET) {
                if let Some(lengths) = &lengths {
                    assert_eq!(lengths[at], target.min(steps as u32));
                    let context = inputs.iter().skip(at).step_by(rows).take(lengths[at] as usize);
                    assert!(context.copied().eq(target - lengths[at]..target));
                } else {
                    assert_eq!(inputs[at], target - 1);
                }
                all.push(target);
            }
        }
        all.sort_unstable();
        all
    }

    fn predict() -> impl Strategy<Value = Predict> {
        prop_oneof![Just(Predict::Every), Just(Predict::Last)]
    }

    proptest! {
        #[test]
        fn evaluation_scores_each_token_once(len in prop_oneof![0..300usize, 0..9000usize], predict in predict()) {
            let tokens = counting(len);
            assert_eq!(targets_of(Windows::for_evaluation((&tokens, 0), predict, 5), 0), tokens);
        }

        #[test]
        fn training_covers_the_text(len in 0..500usize, shape in [1..20usize, 1..20], predict in predict(), epoch: u64) {
            let tokens = counting(len);
            let mut targets = targets_of(Windows::for_training((&tokens, 0), predict, shape, 1), epoch);
            assert!(targets.len() < len + shape[0] * shape[1]);
            targets.dedup();
            assert_eq!(targets, tokens);
        }
    }

    #[test]
    fn streams_go_on_between_batches() {
        let tokens = counting(1000);
        let mut windows = Windows::for_training((&tokens, 0), Predict::Every, [10, 4], 1);
        let (first, second) = (windows.window(0, 0), windows.window(0, 1));
        assert_eq!(first.targets[9 * 4..], second.inputs[..4]);
        assert_eq!((first.continues, second.continues), (false, true));
    }

    #[test]
    fn a_batch_depends_on_its_epoch_and_not_on_earlier_calls() {
        let tokens = counting(1000);
        for predict in [Predict::Every, Predict::Last] {
            let fresh = || Windows::for_training((&tokens, 0), predict, [10, 4], 1);
            let mut used = fresh();
            assert_ne!(used.window(0, 3).targets, used.window(1, 3).targets);
            assert_eq!(used.window(2, 3).targets, fresh().window(2, 3).targets);
        }
    }
}
