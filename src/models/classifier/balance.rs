//! Evening out the classes of the training part.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::batches::pooled;
use super::inputs::Inputs;
use super::network::Network;
use crate::backend::Device;
use crate::backend::comm::Replicas;
use crate::error::{Result, check_setting};
use crate::rng::{self, Rng};
use crate::tensor::Tensor;

/// SMOTE looks for neighbours among a random sample of a class this large, so that its time is not quadratic.
const MOST_CANDIDATES: usize = 8192;
const ROWS_AT_ONCE: usize = 512;

/// How rare classes get as much say as common ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BalanceMethod {
    /// They do not.
    None,
    /// Each text's loss is divided by the size of its class.
    Weights,
    /// Random texts of each class are repeated until it is as large as the largest.
    Oversample,
    /// Random texts of each class are left out until it is as small as the smallest.
    Undersample,
    /// As `Oversample`, but each new text is a blend of one and a near neighbour of its class.
    Smote,
}

/// How the training part is balanced.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BalanceSettings {
    /// The method.
    pub method: BalanceMethod,
    /// SMOTE blends a text with one of this many nearest.
    pub neighbours: usize,
}

impl BalanceSettings {
    /// Refuses values that are out of range.
    pub fn validate(&self) -> Result<()> {
        check_setting("balance.neighbours", self.neighbours, 1..=1000)
    }
}

/// A text, or a blend of two.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Example {
    pub row: u32,
    pub neighbour: u32,
    /// The neighbour's share.
    pub blend: f32,
    pub class: u32,
}

impl Example {
    pub fn plain(row: usize, class: u32) -> Self {
        Self { row: row as u32, neighbour: row as u32, blend: 0.0, class }
    }

    /// The rows that it is made of, with their shares.
    pub fn parts(self) -> impl Iterator<Item = (usize, f32)> + Clone {
        [(self.row as usize, 1.0 - self.blend), (self.neighbour as usize, self.blend)]
            .into_iter()
            .filter(|part| part.1 > 0.0)
    }
}

/// What an epoch goes through.
#[derive(Clone, Debug, Default)]
pub(crate) struct Examples {
    pub(super) all: Vec<Example>,
    /// The factor on the loss of each class's examples.
    pub(super) loss_weights: Vec<f32>,
    /// The factors that balance real texts in the same way, such as those of the validation part.
    pub class_weights: Vec<f32>,
}

impl Examples {
    /// `network` has its first weights, by which SMOTE finds neighbours.
    pub fn new(
        settings: &BalanceSettings,
        (network, inputs): (&Network, &Inputs),
        truth: &[u32],
        seed: u64,
    ) -> Result<Self> {
        let mut members = vec![Vec::new(); network.shape.classes];
        truth.iter().enumerate().for_each(|(row, &class)| members[class as usize].push(Example::plain(row, class)));
        let sizes = || members.iter().map(Vec::len).filter(|&size| size > 0);
        let (smallest, largest) = (sizes().min().unwrap_or(0), sizes().max().unwrap_or(0));
        let weight = |own: &Vec<_>| truth.len() as f32 / (sizes().count() * own.len().max(1)) as f32;
        let (even, plain): (Vec<f32>, _) = (members.iter().map(weight).collect(), vec![1.0; members.len()]);

        let (method, mut rng) = (settings.method, Rng::new(seed).fork(rng::label("balance")));
        for own in members.iter_mut().filter(|own| !own.is_empty()) {
            rng.shuffle(own);
            let real = own.len();
            match method {
                BalanceMethod::None | BalanceMethod::Weights => {}
                BalanceMethod::Undersample => own.truncate(smallest),
                BalanceMethod::Smote if (2..largest).contains(&real) => {
                    let nearest = nearest(&pooled(network, inputs, own)?, real, settings.neighbours)?;
                    for at in (0..real).cycle().take(largest - real) {
                        let neighbour = own[nearest[at][rng.below(nearest[at].len())]].row;
                        own.push(Example { neighbour, blend: rng.uniform(), ..own[at] });
                    }
                }
                BalanceMethod::Oversample | BalanceMethod::Smote => {
                    (0..largest - real).for_each(|at| own.push(own[at]))
                }
            }
        }
        Ok(Self {
            all: members.concat(),
            loss_weights: if method == BalanceMethod::Weights { &even } else { &plain }.clone(),
            class_weights: if method == BalanceMethod::None { plain } else { even },
        })
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// What each of so many real texts counts for.
    pub fn row_weights(&self, rows: usize) -> Vec<f32> {
        let mut weights = vec![0.0; rows];
        for example in &self.all {
            example.parts().for_each(|(row, share)| weights[row] += share * self.loss_weights[example.class as usize]);
        }
        weights
    }

    /// Those of rank 0.
    pub fn shared(self, replicas: &Replicas) -> Result<Self> {
        let share = |weights| replicas.broadcast(weights).map(|weights| weights.to_vec());
        let (loss_weights, class_weights) = (share(self.loss_weights)?, share(self.class_weights)?);
        Ok(Self { all: replicas.broadcast(self.all)?.to_vec(), loss_weights, class_weights })
    }
}

/// For each of `rows` vectors, at least two, the `count` others with the most similar direction. It is always worked out
/// on the CPU in f32, so that a run resumed on other devices has the same examples.
fn nearest(vectors: &[f32], rows: usize, count: usize) -> Result<Vec<Vec<usize>>> {
    let (cpu, candidates) = (Device::cpu()?, rows.min(MOST_CANDIDATES));
    let vectors = Tensor::new(&cpu, &[rows, vectors.len() / rows], vectors)?;
    let directions = vectors.div(&vectors.square()?.sum(1)?.affine(1.0, 1e-20)?.sqrt()?.reshape(&[rows, 1])?)?;
    let mut all = Vec::with_capacity(rows);
    for start in (0..rows).step_by(ROWS_AT_ONCE) {
        let block = directions.slice(0, start..rows.min(start + ROWS_AT_ONCE))?;
        for cosines in block.linear(&directions.slice(0, 0..candidates)?, None)?.to_vec::<f32>()?.chunks(candidates) {
            let mut best: Vec<usize> = Vec::with_capacity(count + 1);
            for other in (0..candidates).filter(|&other| other != all.len()) {
                if best.get(count - 1).is_none_or(|&last| cosines[other] > cosines[last]) {
                    best.insert(best.partition_point(|&kept| cosines[kept] >= cosines[other]), other);
                    best.truncate(count);
                }
            }
            all.push(best);
        }
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_go_by_direction_and_leave_out_the_vector_itself() {
        let vectors = [1.0, 0.0, 0.0, 1.0, 90.0, 10.0, 0.1, 0.5, 0.0, 0.0];
        assert_eq!(nearest(&vectors, 5, 2).unwrap(), [[2, 3], [3, 2], [0, 3], [1, 2], [0, 1]]);
        assert_eq!(nearest(&vectors[..4], 2, 5).unwrap(), [[1], [0]]);
    }
}
