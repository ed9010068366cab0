//! The fused optimizer step beside PyTorch's equations in f64.

use super::report::{Comparison, Limits, length};
use super::{random_values, widen};
use crate::backend::Device;
use crate::error::Result;
use crate::nn::{Init, Parameters, Scope};
use crate::rng::Rng;
use crate::tensor::{Tensor, no_grad};
use crate::train::{Algorithm, Optimizer, OptimizerSettings};

/// The size of each step's gradients: clipped, not clipped, skipped for being infinite or NaN, clipped.
const GRADIENT_SIZES: [f32; 5] = [1.0, 1e-3, f32::INFINITY, f32::NAN, 0.5];
const LEARNING_RATE: f32 = 0.125;

pub(super) struct OptimizerCase {
    pub name: String,
    settings: OptimizerSettings,
    matrix: [usize; 2],
    is_sparse: bool,
}

pub(super) fn all(large: bool) -> Vec<OptimizerCase> {
    // A large epsilon shows whether it is added in the right place.
    let base = OptimizerSettings { momentum: 0.8, square_decay: 0.95, epsilon: 1e-3, ..Default::default() };
    let variants = [
        ("sgd", OptimizerSettings { algorithm: Algorithm::Sgd, ..base }),
        ("sgd with l2, clipped", OptimizerSettings { algorithm: Algorithm::Sgd, l2: 0.1, clip_norm: 2.0, ..base }),
        ("adam", base),
        ("adam with l2, clipped", OptimizerSettings { l2: 0.01, clip_norm: 2.0, ..base }),
        ("adamw", OptimizerSettings { algorithm: Algorithm::AdamW, weight_decay: 0.2, ..base }),
        ("rmsprop", OptimizerSettings { algorithm: Algorithm::RmsProp, ..base }),
    ];
    let matrices = &[[37, 29], [601, 333]][..1 + usize::from(large)];
    let cases = |(&matrix, is_sparse)| {
        variants.map(|(name, settings)| OptimizerCase {
            name: format!("optimizer {name} {matrix:?}{}", if is_sparse { ", sparse" } else { "" }),
            settings,
            matrix,
            is_sparse,
        })
    };
    matrices.iter().flat_map(|matrix| [(matrix, false), (matrix, true)]).flat_map(cases).collect()
}

/// One weight with its moments.
#[derive(Clone, Copy)]
struct Weight {
    value: f64,
    mean: f64,
    square: f64,
}

impl Weight {
    fn update(&mut self, settings: &OptimizerSettings, gradient: f64, decays: bool, count: i32) {
        let OptimizerSettings { momentum, square_decay, epsilon, l2, weight_decay, .. } = *settings;
        let (rate, penalized) = (f64::from(LEARNING_RATE), if decays { self.value } else { 0.0 });
        let gradient = gradient + l2 * penalized;
        self.square = square_decay * self.square + (1.0 - square_decay) * gradient * gradient;
        let direction = match settings.algorithm {
            Algorithm::Sgd => {
                self.mean = momentum * self.mean + gradient;
                self.mean
            }
            Algorithm::Adam | Algorithm::AdamW => {
                self.mean = momentum * self.mean + (1.0 - momentum) * gradient;
                let deviation = (self.square / (1.0 - square_decay.powi(count))).sqrt();
                self.mean / (1.0 - momentum.powi(count)) / (deviation + epsilon)
            }
            Algorithm::RmsProp => gradient / (self.square.sqrt() + epsilon),
        };
        self.value -= rate * (direction + weight_decay * penalized);
    }
}

impl OptimizerCase {
    pub fn check(&self, device: &Device, limits: Limits, mut rng: Rng) -> Result<Vec<Comparison>> {
        let mut parameters = Parameters::new(device, rng.below(usize::MAX) as u64);
        let bias = parameters.scope("").parameter("bias", &[5], Init::Uniform(1.0))?;
        let add = if self.is_sparse { Scope::sparse_parameter } else { Scope::parameter };
        let matrix = add(&mut parameters.scope(""), "matrix", &self.matrix, Init::Uniform(1.0))?;
        let flat = || Tensor::concat(&[&bias, &matrix.reshape(&[matrix.len()])?], 0);
        let row_sums = || no_grad(|| Tensor::full(device, &self.matrix[1..], 1.0)?.linear(&matrix, None)?.to_vec());
        let start = |value| Weight { value, mean: 0.0, square: 0.0 };
        let mut weights: Vec<Weight> = widen(&flat()?.to_vec()?).into_iter().map(start).collect();
        // This leaves a packed copy of the matrix, which an update must not let live on.
        row_sums()?;

        let mut optimizer = Optimizer::new(&parameters, self.settings)?;
        let (mut comparisons, mut count) = (Vec::new(), 0);
        for size in GRADIENT_SIZES {
            let mut gradients = random_values(&mut rng, &[weights.len()], if size.is_finite() { size } else { 1.0 });
            // Runs of zeros that differ from step to step, and cover some vectors whole and others in part.
            gradients.chunks_mut(37).filter(|_| rng.below(2) == 0).for_each(|run| run.fill(0.0));
            gradients[weights.len() - 1] = size;
            let loss = flat()?.mul(&Tensor::new(device, &[weights.len()], &gradients)?)?.sum_all()?;
            optimizer.minimize(&loss, LEARNING_RATE)?;
            if size.is_finite() {
                count += 1;
                let (gradients, most) = (widen(&gradients), self.settings.clip_norm);
                let norm = length(gradients.iter().copied());
                let clip = if most > 0.0 { (most / (norm + 1e-6)).min(1.0) } else { 1.0 };
                for (at, (weight, gradient)) in weights.iter_mut().zip(gradients).enumerate() {
                    let is_matrix = at >= bias.len();
                    if !(self.is_sparse && is_matrix && gradient == 0.0) {
                        weight.update(&self.settings, gradient * clip, is_matrix, count);
                    }
                }
                let (name, ours) = (format!("gradient norm {count}"), optimizer.gradient_norm()?);
                comparisons.push(Comparison::by_element(&name, &[ours], &[norm], limits.plain));
            }
        }

        let expected: Vec<f64> = weights.iter().map(|weight| weight.value).collect();
        let sums: Vec<f64> = expected[bias.len()..].chunks(self.matrix[1]).map(|row| row.iter().sum()).collect();
        let state = optimizer.state()?;
        comparisons.extend([
            Comparison::by_element("weights", &flat()?.to_vec()?, &expected, limits.plain),
            Comparison::by_element("product with the new weights", &row_sums()?, &sums, limits.product),
            Comparison::by_element(
                "updates and skips",
                &[state.updates as f32, state.skipped as f32],
                &[3.0, 2.0],
                0.0,
            ),
        ]);
        Ok(comparisons)
    }
}
