//! Models whose logits are linear in a text's n-grams. They are fitted and applied on the host.

use rayon::prelude::*;

use super::bayes::Counts;
use super::mixture::HeldOut;
use super::scores::Logits;
use super::sparse::{Entry, Sparse};
use super::svm::fit_svm;
use super::values::Values;
use crate::backend::Device;
use crate::error::{Error, Result};

/// 1 GiB of them; fitting holds several such tables.
const MOST_WEIGHTS: usize = 1 << 28;
/// For texts of length 1.
const COSTS: [f32; 4] = [0.06, 0.25, 1.0, 4.0];
/// An SVM's margins of 1 and -1 as logits, and naive Bayes left out.
const GUESS: [f32; 2] = [2.5, 0.0];

#[derive(Clone, Debug)]
pub(crate) struct Linear {
    /// `[features, classes]`
    pub weights: Values<f32>,
    pub bias: Vec<f32>,
}

impl Linear {
    pub(super) fn score(&self, entries: &[Entry], logits: &mut [f32]) {
        /// A few classes at a time keep their sums in registers.
        fn add<const N: usize>(model: &Linear, entries: &[Entry], first: usize, logits: &mut [f32]) -> usize {
            let (all, (groups, _)) = (&*model.weights, logits[first..].as_chunks_mut::<N>());
            for (index, group) in groups.iter_mut().enumerate() {
                let mut sums = *group;
                for &Entry { id, weight } in entries {
                    let weights = &all[id as usize * model.bias.len() + first + index * N..][..N];
                    sums = std::array::from_fn(|at| sums[at] + weight * weights[at]);
                }
                *group = sums;
            }
            first + groups.len() * N
        }
        logits.copy_from_slice(&self.bias);
        [add::<16>, add::<4>, add::<2>, add::<1>].iter().fold(0, |done, add| add(self, entries, done, logits));
    }

    pub fn logits(&self, texts: &Sparse) -> Logits {
        let mut logits = Logits::zeros(texts.len(), self.bias.len());
        let rows = logits.values.par_chunks_mut(logits.classes).with_min_len(256);
        rows.enumerate().for_each(|(row, logits)| self.score(texts.row(row), logits));
        logits
    }
}

/// The training part, for a linear model.
pub(super) struct Fitting<'a> {
    pub texts: &'a Sparse,
    pub truth: &'a [u32],
    /// What each text counts for.
    pub weights: &'a [f32],
    pub features: usize,
    pub classes: usize,
}

impl<'a> Fitting<'a> {
    pub fn new(
        texts: &'a Sparse,
        (truth, weights): (&'a [u32], &'a [f32]),
        [features, classes]: [usize; 2],
    ) -> Result<Self> {
        if features.saturating_mul(classes) > MOST_WEIGHTS {
            return Err(Error::Usage(format!(
                "{features} n-grams and {classes} classes make too large a linear model; set features.most to {}",
                MOST_WEIGHTS / classes
            )));
        }
        Ok(Self { texts, truth, weights, features, classes })
    }
}

/// A blend of a support vector machine and naive Bayes. The validation part picks the cost, alpha and blend.
pub(crate) fn fit_linear_path(
    [train, valid]: [&Sparse; 2],
    truth_and_weights: (&[u32], &[f32]),
    features: usize,
    held_out: HeldOut,
) -> Result<Linear> {
    let fitting = Fitting::new(train, truth_and_weights, [features, held_out.class_weights.len()])?;
    let (rows, nothing) =
        ((0..train.len()).flat_map(|row| train.row(row)), Logits::zeros(valid.len(), fitting.classes));
    let mean_square = rows.map(|entry| f64::from(entry.weight).powi(2)).sum::<f64>() / train.len() as f64;
    let values_at_once = (features + train.len()) * fitting.classes * COSTS.len().min(rayon::current_num_threads());
    Device::cpu()?.ensure_room(4 * values_at_once as u64)?;
    let try_cost = |cost: &f32| {
        let svm = fit_svm(&fitting, cost / mean_square as f32);
        let logits = svm.logits(valid);
        (held_out.mix([&logits, &nothing], GUESS).1, svm, logits)
    };
    let best = COSTS.par_iter().with_max_len(1).map(try_cost).min_by(|a, b| a.0.total_cmp(&b.0));
    let (_, mut blend, margins) = best.expect("there are costs");

    let counts = Counts::of(&fitting);
    let bayes = counts.model(counts.best_alpha(valid, |logits| held_out.mix([&margins, logits], GUESS).1));
    let (factors, _) = held_out.mix([&margins, &bayes.logits(valid)], GUESS);
    for (own, theirs) in [(blend.weights.make_mut(), &*bayes.weights), (&mut blend.bias, &bayes.bias)] {
        own.iter_mut().zip(theirs).for_each(|(own, theirs)| *own = factors[0] * *own + factors[1] * theirs);
    }
    Ok(blend)
}
