//! Multinomial naive Bayes.

use rayon::prelude::*;

use super::features::Features;
use super::linear::{Fitting, Linear};
use super::scores::Logits;
use super::sparse::{Entry, Sparse};
use crate::backend::comm::even_part;
use crate::data::Rows;
use crate::error::Result;

/// What is tried where no alpha is given.
const ALPHAS: [f64; 9] = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.5, 1.0, 3.0];
/// The logarithms of whole counts below this are worked out once.
const SMALL_COUNTS: usize = 256;

/// The sums that naive Bayes rests on.
pub(super) struct Counts {
    /// `[features, classes]`
    by_feature: Vec<f32>,
    /// The sum of those, by class.
    totals: Vec<f64>,
    texts: Vec<f64>,
}

impl Counts {
    pub fn of(fitting: &Fitting) -> Self {
        let &Fitting { texts, truth, weights, features, classes } = fitting;
        let parts = rayon::current_num_threads().min(classes);
        // Each thread counts some classes, in f64, which stays exact far beyond the 2^24 of f32.
        let count = |part| {
            let own = even_part(&(0..classes), part, parts);
            let mut counts = vec![vec![0.0f64; features]; own.len()];
            for row in (0..truth.len()).filter(|&row| own.contains(&(truth[row] as usize))) {
                let counts = &mut counts[truth[row] as usize - own.start];
                let add = |&Entry { id, weight }| counts[id as usize] += f64::from(weight * weights[row]);
                texts.row(row).iter().for_each(add);
            }
            counts
        };
        let by_class: Vec<Vec<f64>> = (0..parts).into_par_iter().flat_map_iter(count).collect();
        let mut by_feature = Vec::with_capacity(features * classes);
        (0..features).for_each(|feature| by_feature.extend(by_class.iter().map(|counts| counts[feature] as f32)));
        let mut texts = vec![0.0; classes];
        truth.iter().zip(weights).for_each(|(&class, &weight)| texts[class as usize] += f64::from(weight));
        Self { by_feature, totals: by_class.iter().map(|counts| counts.iter().sum()).collect(), texts }
    }

    /// Logits are log-probabilities plus a number that all classes share, which keeps long sums precise.
    pub fn model(&self, alpha: f64) -> Linear {
        let (classes, log) = (self.totals.len(), |count: f32| (f64::from(count) / alpha).ln_1p() as f32);
        let small: Vec<f32> = (0..SMALL_COUNTS).map(|count| log(count as f32)).collect();
        let log = |count: f32| {
            small.get(count as usize).filter(|_| count as u8 as f32 == count).map_or_else(|| log(count), |&log| log)
        };
        let smoothed = |total: &f64| (total + alpha * (self.by_feature.len() / classes) as f64).ln();
        let shared = self.totals.iter().map(smoothed).sum::<f64>() / classes as f64;
        let offsets: Vec<f32> = self.totals.iter().map(|total| (smoothed(total) - shared) as f32).collect();
        let weights = self.by_feature.iter().zip(offsets.iter().cycle()).map(|(&count, offset)| log(count) - offset);
        let all: f64 = self.texts.iter().sum();
        // A class without training texts is all but impossible, and the loss stays finite.
        Linear {
            weights: weights.collect::<Vec<_>>().into(),
            bias: self.texts.iter().map(|own| (own.max(1e-9) / all).ln() as f32).collect(),
        }
    }

    /// The alpha whose logits for `valid` have the least `cost`; of equals, the first.
    pub fn best_alpha<C: PartialOrd + Send>(&self, valid: &Sparse, cost: impl Fn(&Logits) -> C + Sync) -> f64 {
        let costs: Vec<C> = ALPHAS.par_iter().map(|&alpha| cost(&self.model(alpha).logits(valid))).collect();
        ALPHAS[(0..costs.len()).fold(0, |best, at| if costs[at] < costs[best] { at } else { best })]
    }
}

/// The model and its alpha. An `alpha` of 0 is replaced by the one that is most accurate on `valid`.
pub(crate) fn fit_bayes(
    features: &Features,
    [train, valid]: [&Rows; 2],
    classes: usize,
    alpha: f64,
) -> Result<(Linear, f64)> {
    let (texts, weights) = (&features.encode_all(&train.texts), &vec![1.0; train.classes.len()]);
    let counts = Counts::of(&Fitting::new(texts, (&train.classes, weights), [features.len(), classes])?);
    let errors = |logits: &Logits| {
        let totals = logits.totals(&valid.classes, &vec![1.0; classes]);
        (-totals.hits, totals.loss)
    };
    let alpha = if alpha > 0.0 { alpha } else { counts.best_alpha(&features.encode_all(&valid.texts), errors) };
    Ok((counts.model(alpha), alpha))
}
