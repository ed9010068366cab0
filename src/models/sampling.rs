//! Drawing a token from logits.

use crate::error::{Error, Result, check_setting};
use crate::rng::{self, Rng};
use crate::text::Vocabulary;

/// How the next token is chosen. The limits apply in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the logits; 0 always takes the likeliest token.
    pub temperature: f64,
    /// Only this many of the likeliest tokens can be drawn; 0 sets no limit.
    pub top_k: usize,
    /// Only the fewest likeliest tokens that reach this probability together can be drawn.
    pub top_p: f64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.7, top_k: 0, top_p: 1.0 }
    }
}

/// Draws tokens, never [`Vocabulary::UNKNOWN`].
#[derive(Clone, Debug)]
pub struct Sampler {
    sampling: Sampling,
    rng: Rng,
    /// Ids with their logits and then their weights; kept to spare an allocation per token.
    candidates: Vec<(u32, f32)>,
}

impl Sampler {
    /// Refuses settings that are out of range.
    pub fn new(sampling: Sampling, seed: u64) -> Result<Self> {
        check_setting("the temperature", sampling.temperature, 0.0..=1000.0)?;
        if !(sampling.top_p > 0.0 && sampling.top_p <= 1.0) {
            return Err(Error::Usage(format!("top-p is {}, but must be above 0 and at most 1", sampling.top_p)));
        }
        Ok(Self { sampling, rng: Rng::new(seed).fork(rng::label("sampling")), candidates: Vec::new() })
    }

    /// The id of the next token, given one logit per id.
    pub fn draw(&mut self, logits: &[f32]) -> Result<u32> {
        let (Sampling { temperature, top_k, top_p }, candidates) = (self.sampling, &mut self.candidates);
        candidates.clear();
        candidates.extend((0..).zip(logits.iter().copied()).skip(Vocabulary::UNKNOWN as usize + 1));
        ensure_finite(logits)?;
        let likeliest_first = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        let sharpness = (temperature as f32).recip();
        let keep = if sharpness.is_finite() { top_k } else { 1 };
        if (1..candidates.len()).contains(&keep) {
            candidates.select_nth_unstable_by(keep - 1, likeliest_first);
            candidates.truncate(keep);
        }
        if let [(only, _)] = candidates[..] {
            return Ok(only);
        }

        let highest = candidates.iter().fold(f32::MIN, |highest, &(_, logit)| highest.max(logit));
        candidates.iter_mut().for_each(|(_, logit)| *logit = ((*logit - highest) * sharpness).exp());
        let mut total: f32 = candidates.iter().map(|&(_, weight)| weight).sum();
        if top_p < 1.0 {
            // Tokens this light cannot be needed to reach top-p, and leaving them out makes the sort short.
            let negligible = total * (1.0 - top_p as f32) / candidates.len() as f32;
            candidates.retain(|&(_, weight)| weight >= negligible.min(1.0));
            candidates.sort_unstable_by(likeliest_first);
            total = first_to_reach(candidates, total * top_p as f32).1;
        }
        Ok(first_to_reach(candidates, total * (1.0 - self.rng.uniform())).0)
    }
}

/// There must also be a token beside the unknown one.
pub(super) fn ensure_finite(logits: &[f32]) -> Result<()> {
    if logits.len() < 2 || !logits.iter().all(|logit| logit.is_finite()) {
        return Err(Error::Data("the model's predictions are not finite; its weights are unusable".into()));
    }
    Ok(())
}

/// The id at which the running sum of the weights reaches `goal`, or else the last one, and that sum.
fn first_to_reach(candidates: &[(u32, f32)], goal: f32) -> (u32, f32) {
    let mut reached = (Vocabulary::UNKNOWN, 0.0);
    for &(id, weight) in candidates {
        reached = (id, reached.1 + weight);
        if reached.1 >= goal {
            break;
        }
    }
    reached
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_limited_distribution() {
        // The unknown token is by far the likeliest.
        let logits = [90.0f32, 0.1, 0.4, 0.2, 0.3].map(f32::ln);
        let cases = [
            ((1.0, 0, 1.0), [0.0, 1.0, 4.0, 2.0, 3.0]),
            ((0.5, 0, 1.0), [0.0, 1.0, 16.0, 4.0, 9.0]),
            ((0.0, 0, 1.0), [0.0, 0.0, 1.0, 0.0, 0.0]),
            ((1e-30, 0, 1.0), [0.0, 0.0, 1.0, 0.0, 0.0]),
            ((1.0, 3, 1.0), [0.0, 0.0, 4.0, 2.0, 3.0]),
            ((1.0, 99, 0.65), [0.0, 0.0, 4.0, 0.0, 3.0]),
            ((1.0, 2, 0.55), [0.0, 0.0, 1.0, 0.0, 0.0]),
            ((1.0, 0, 1e-60), [0.0, 0.0, 1.0, 0.0, 0.0]),
        ];
        for ((temperature, top_k, top_p), weights) in cases {
            let mut sampler = Sampler::new(Sampling { temperature, top_k, top_p }, 1).unwrap();
            let mut shares = [0.0f64; 5];
            (0..20_000).for_each(|_| shares[sampler.draw(&logits).unwrap() as usize] += 1.0 / 20_000.0);
            for (share, weight) in shares.into_iter().zip(weights) {
                let allowed = if weight == 0.0 { 0.0 } else { 0.015 };
                let error = (share - weight / weights.iter().sum::<f64>()).abs();
                assert!(error <= allowed, "{:?} gave {shares:?}", sampler.sampling);
            }
        }
    }

    #[test]
    fn logits_that_are_not_finite_are_an_error() {
        assert!(Sampler::new(Sampling::default(), 0).unwrap().draw(&[0.0, f32::NAN, 1.0]).is_err());
    }
}
