//! Weighing two models' logits against each other on held-out texts. The same two factors calibrate the probabilities.

use super::scores::{Logits, log_sum_exp};

/// In nats over all texts, per squared distance of a factor from its guess. It decides only where texts are few.
const PULL_TO_GUESS: f64 = 1.0;
const MOST_STEPS: usize = 30;

/// The true classes of the validation part, and what a text of each class counts for.
#[derive(Clone, Copy)]
pub(crate) struct HeldOut<'a> {
    pub truth: &'a [u32],
    pub class_weights: &'a [f32],
}

/// The loss with its derivatives by the factors.
#[derive(Default)]
struct Bowl {
    loss: f64,
    slope: [f64; 2],
    curvature: [[f64; 2]; 2],
}

impl HeldOut<'_> {
    /// The factors with the least loss, and that loss, by Newton's method.
    pub fn mix(self, parts: [&Logits; 2], guess: [f32; 2]) -> ([f32; 2], f64) {
        let (mut factors, mut here, mut reach) = (guess, self.bowl(parts, guess, guess), 1.0);
        for _ in 0..MOST_STEPS {
            let Bowl { slope: [a, b], curvature: [[aa, ab], [_, bb]], .. } = here;
            let step = [bb * a - ab * b, aa * b - ab * a].map(|product| product / (aa * bb - ab * ab));
            if step[0] * a + step[1] * b < 1e-3 {
                break;
            }
            let moved = [0, 1].map(|at| factors[at] - (reach * step[at]) as f32);
            let there = self.bowl(parts, moved, guess);
            match there.loss < here.loss {
                true => (factors, here, reach) = (moved, there, 1.0),
                false => reach /= 4.0,
            }
        }
        (factors, here.loss)
    }

    fn bowl(self, parts: [&Logits; 2], factors: [f32; 2], guess: [f32; 2]) -> Bowl {
        let mut bowl = Bowl::default();
        for at in 0..2 {
            let distance = f64::from(factors[at] - guess[at]);
            bowl.loss += PULL_TO_GUESS * distance * distance / 2.0;
            (bowl.slope[at], bowl.curvature[at][at]) = (PULL_TO_GUESS * distance, PULL_TO_GUESS);
        }
        let mixed = Logits::mixed(parts, factors);
        for (((mixed, first), second), &class) in mixed.rows().zip(parts[0].rows()).zip(parts[1].rows()).zip(self.truth)
        {
            let (class, total) = (class as usize, log_sum_exp(mixed));
            let (mut mean, mut square) = ([0.0; 2], [[0.0; 2]; 2]);
            for other in 0..mixed.len() {
                let chance = f64::from((mixed[other] - total as f32).exp());
                let lead = [first, second].map(|logits| f64::from(logits[other] - logits[class]));
                for at in 0..2 {
                    mean[at] += chance * lead[at];
                    (0..2).for_each(|by| square[at][by] += chance * lead[at] * lead[by]);
                }
            }
            let weight = f64::from(self.class_weights[class]);
            bowl.loss += weight * (total - f64::from(mixed[class]));
            for at in 0..2 {
                bowl.slope[at] += weight * mean[at];
                (0..2).for_each(|by| bowl.curvature[at][by] += weight * (square[at][by] - mean[at] * mean[by]));
            }
        }
        bowl
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rng::Rng;

    #[test]
    fn it_finds_the_factors_that_the_classes_were_drawn_with() {
        let mut rng = Rng::new(3);
        let mut random = || Logits { classes: 3, values: (0..60_000).map(|_| rng.normal()).collect() };
        let parts = [&random(), &random()];
        let draw = |prediction: &super::super::Prediction| {
            let (chances, dart) = (&prediction.probabilities, rng.uniform());
            u32::from(dart > chances[0]) + u32::from(dart > chances[0] + chances[1])
        };
        let truth: Vec<u32> = Logits::mixed(parts, [0.3, 1.5]).predictions().unwrap().iter().map(draw).collect();
        for guess in [[1.0, 1.0], [30.0, 0.0]] {
            let (factors, _) = HeldOut { truth: &truth, class_weights: &[1.0; 3] }.mix(parts, guess);
            approx::assert_abs_diff_eq!(factors[..], [0.3, 1.5][..], epsilon = 0.05);
        }
    }
}
