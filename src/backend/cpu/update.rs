//! The fused optimizer step: one pass for the gradient norm, one for everything else.

use super::Cpu;
use super::memory::Shared;
use super::reduce::sum;
use super::simd::{Lanes, Simd, each_vector, prefetch_values, vectorized};
use super::storage::{read, write};
use crate::backend::update::{Update, UpdateRule, UpdateStatus};
use crate::error::Result;

/// Values per partial sum of squares; fixed, so that the norm does not depend on the threads.
const NORM_BLOCK: usize = 4096;
/// Slots start on multiples of this.
const LINE: usize = 16;

/// The scalars of one step, for one slot.
#[derive(Clone, Copy)]
struct Factors {
    gradient: f32,
    l2: f32,
    shrink: f32,
    rate: f32,
    /// Adam's correction of the second moment.
    square: f32,
}

impl<V: Simd> Cpu<V> {
    pub(super) fn update_weights(&self, args: &Update) -> Result<()> {
        let (mut gradients, rate) = (write(args.gradients)?, read(args.learning_rate)?[0]);
        let mut status = write(args.status)?;
        let status: &mut UpdateStatus = &mut bytemuck::cast_slice_mut(&mut status)[0];
        let Some(gradient) = status.advance(self.norm(&gradients)?, args.clip_norm, false) else {
            gradients.fill(0.0);
            return Ok(());
        };
        let correction = |beta: f32| (1.0 - f64::from(beta).powf(status.updates.into())).recip() as f32;
        let (first, square) = match args.rule {
            UpdateRule::Adam { beta1, beta2, .. } => (correction(beta1), correction(beta2)),
            _ => (1.0, 1.0),
        };
        let plain = Factors { gradient, l2: 0.0, shrink: 1.0, rate: rate * first, square };
        let decaying = Factors { l2: args.l2, shrink: 1.0 - rate * args.weight_decay, ..plain };

        let mut weights = args.slots.iter().map(|slot| write(&slot.weights)).collect::<Result<Vec<_>>>()?;
        let weights: Vec<_> = weights.iter_mut().map(|weights| Shared::new(weights)).collect();
        let len = gradients.len();
        let flat = [&mut gradients[..], &mut write(args.first_moments)?[..], &mut write(args.second_moments)?[..]];
        self.team.for_rows(len / LINE, len, flat, |lines, mut flat| {
            let own = lines.start * LINE..lines.end * LINE;
            for (slot, weights) in args.slots.iter().zip(&weights) {
                let (start, end) = (slot.offset.max(own.start), (slot.offset + weights.len()).min(own.end));
                if start < end {
                    // SAFETY: the workers' ranges are disjoint.
                    let weights = unsafe { weights.part_mut(start - slot.offset, end - start) };
                    let flat = flat.each_mut().map(|values| &mut values[start - own.start..end - own.start]);
                    let factors = if slot.decays { decaying } else { plain };
                    match slot.is_sparse {
                        true => vectorized!(V, apply_sparsely::<V>(args.rule, factors, weights, flat)),
                        false => vectorized!(V, apply::<V, false>(args.rule, factors, weights, flat)),
                    }
                }
            }
        })
    }

    fn norm(&self, values: &[f32]) -> Result<f32> {
        let mut squares = vec![0.0; values.len().div_ceil(NORM_BLOCK)];
        self.team.for_rows(squares.len(), values.len(), [&mut squares], |blocks, [squares]| {
            for (square, block) in squares.iter_mut().zip(values[blocks.start * NORM_BLOCK..].chunks(NORM_BLOCK)) {
                *square = vectorized!(V, sum::<V, true>(block)) as f32;
            }
        })?;
        Ok(squares.into_iter().map(f64::from).sum::<f64>().sqrt() as f32)
    }
}

/// Looks for lines with a gradient first, so that the weights and moments of several can be on their way at once.
#[inline(always)]
fn apply_sparsely<V: Simd>(rule: UpdateRule, factors: Factors, weights: &mut [f32], mut flat: [&mut [f32]; 3]) {
    const BLOCK: usize = 1024 * LINE;
    const AHEAD: usize = 12;
    let mut starts = [0; BLOCK / LINE];
    for block in (0..weights.len()).step_by(BLOCK) {
        let (lines, rest) = flat[0][block..weights.len().min(block + BLOCK)].as_chunks::<LINE>();
        let mut count = 0;
        for (index, line) in lines.iter().enumerate() {
            starts[count] = block + index * LINE;
            count += usize::from(line.iter().fold(0, |bits, value| bits | value.to_bits()) != 0);
        }
        if !rest.is_empty() {
            starts[count] = block + lines.len() * LINE;
            count += 1;
        }
        for turn in 0..count + AHEAD {
            if let Some(&later) = starts[..count].get(turn) {
                [&*weights, flat[1], flat[2]].iter().for_each(|values| prefetch_values(&values[later], 1));
            }
            if let Some(start) = turn.checked_sub(AHEAD).map(|due| starts[due]) {
                let line = start..weights.len().min(start + LINE);
                let [gradients, first, second] = &mut flat;
                let flat = [&mut gradients[line.clone()], &mut first[line.clone()], &mut second[line.clone()]];
                apply::<V, true>(rule, factors, &mut weights[line], flat);
            }
        }
    }
}

#[inline(always)]
fn apply<V: Simd, const SPARSE: bool>(
    rule: UpdateRule,
    factors: Factors,
    weights: &mut [f32],
    [gradients, first, second]: [&mut [f32]; 3],
) {
    #[inline(always)]
    fn blend<V: Simd>(old: V, keep: f32, new: V) -> V {
        old.mul_add(V::splat(keep), new * V::splat(1.0 - keep))
    }
    /// In a sparse slot, only where `raw` is not zero.
    #[inline(always)]
    fn store<V: Simd, const SPARSE: bool>(raw: V, new: V, values: &mut [f32], lanes: Lanes) {
        let one = V::splat(1.0);
        let changes = (raw.at_least(V::zero() - raw) * V::splat(f32::MAX)).at_most(one);
        if SPARSE { new.mul_add(changes, V::load(values, lanes) * (one - changes)) } else { new }.store(values, lanes);
    }
    each_vector!(V, weights.len(), |lanes| {
        let (weight, raw) = (V::load(weights, lanes), V::load(gradients, lanes));
        let gradient = raw.mul_add(V::splat(factors.gradient), weight * V::splat(factors.l2));
        V::zero().store(gradients, lanes);
        let direction = match rule {
            UpdateRule::Sgd { momentum } => {
                let velocity = V::load(first, lanes).mul_add(V::splat(momentum), gradient);
                store::<V, SPARSE>(raw, velocity, first, lanes);
                velocity
            }
            UpdateRule::Adam { beta1, beta2, epsilon } => {
                let mean = blend(V::load(first, lanes), beta1, gradient);
                let square = blend(V::load(second, lanes), beta2, gradient * gradient);
                store::<V, SPARSE>(raw, mean, first, lanes);
                store::<V, SPARSE>(raw, square, second, lanes);
                mean / ((square * V::splat(factors.square)).sqrt() + V::splat(epsilon))
            }
            UpdateRule::RmsProp { decay, epsilon } => {
                let square = blend(V::load(second, lanes), decay, gradient * gradient);
                store::<V, SPARSE>(raw, square, second, lanes);
                gradient / (square.sqrt() + V::splat(epsilon))
            }
        };
        let moved = direction.mul_add(V::splat(-factors.rate), weight * V::splat(factors.shrink));
        store::<V, SPARSE>(raw, moved, weights, lanes);
    });
}
