//! Layer norm and cross-entropy, which each take a row through several passes while it is in cache.

use super::Cpu;
use super::memory::Shared;
use super::simd::{Simd, each_vector, math, vectorized};
use super::storage::{read, read_bounded, write};
use super::team::{VALUES_PER_WORKER, share};
use crate::backend::kernel::{CrossEntropy, CrossEntropyBackward, IGNORED_TARGET, LayerNorm, LayerNormBackward};
use crate::error::Result;

impl<V: Simd> Cpu<V> {
    pub(super) fn normalize_rows(&self, args: &LayerNorm) -> Result<()> {
        let (width, x, weight, bias) = (args.width, read(args.x)?, read(args.weight)?, read(args.bias)?);
        let outputs = [&mut write(args.y)?[..], &mut write(args.moments)?[..]];
        self.team.for_rows(x.len() / width, x.len(), outputs, |rows, [y, moments]| {
            let x = &x[rows.start * width..rows.end * width];
            normalize::<V>(x, [&weight, &bias], args.epsilon, [y, moments]);
        })
    }

    pub(super) fn normalize_rows_backward(&self, args: &LayerNormBackward) -> Result<()> {
        let (width, x, weight) = (args.width, read(args.x)?, read(args.weight)?);
        let (moments, dy, mut dx) = (read(args.moments)?, read(args.dy)?, write(args.dx)?);
        let workers = self.team.workers_for(x.len(), VALUES_PER_WORKER);
        let stride = width.next_multiple_of(32);
        let (sums, dx) = (self.pool.take_zeroed::<f32>(workers * 2 * stride)?, Shared::new(&mut dx));
        let (x, dy, moments, weight, per_value) = (&x[..], &dy[..], &moments[..], &weight[..width], 1.0 / width as f32);
        self.team.run(workers, &|worker| {
            // SAFETY: each worker has its own sums.
            let (d_weight, d_bias) =
                unsafe { sums.shared().part_mut(worker * 2 * stride, 2 * stride) }.split_at_mut(stride);
            vectorized!(V, {
                for row in share(x.len() / width, worker, workers) {
                    let (x, dy) = (&x[row * width..][..width], &dy[row * width..][..width]);
                    // SAFETY: the workers' rows are disjoint.
                    let dx = unsafe { dx.part_mut(row * width, width) };
                    let (mean, precision) = (V::splat(moments[2 * row]), V::splat(moments[2 * row + 1]));
                    let (mut plain, mut aligned) = (V::zero(), V::zero());
                    each_vector!(V, width, |lanes| {
                        let (normal, dy) = ((V::load(x, lanes) - mean) * precision, V::load(dy, lanes));
                        (dy * normal).add_to(d_weight, lanes);
                        dy.add_to(d_bias, lanes);
                        let d_normal = dy * V::load(weight, lanes);
                        (plain, aligned) = (plain + d_normal, d_normal.mul_add(normal, aligned));
                    });
                    let (plain, aligned) = (V::splat(plain.sum() * per_value), V::splat(aligned.sum() * per_value));
                    each_vector!(V, width, |lanes| {
                        let normal = (V::load(x, lanes) - mean) * precision;
                        let d_normal = V::load(dy, lanes) * V::load(weight, lanes);
                        ((d_normal - normal.mul_add(aligned, plain)) * precision).store(dx, lanes);
                    });
                }
            });
            Ok(())
        })?;
        for (index, total) in [args.d_weight, args.d_bias].into_iter().enumerate() {
            let mut total = write(total)?;
            for sums in sums.chunks_exact(stride).skip(index).step_by(2) {
                total.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
            }
        }
        Ok(())
    }

    pub(super) fn score_rows(&self, args: &CrossEntropy) -> Result<()> {
        let (classes, logits) = (args.classes, read(args.logits)?);
        let targets = read_bounded(args.targets, ("cross_entropy", "target"), classes, Some(IGNORED_TARGET))?;
        let outputs = [&mut write(args.losses)?[..], &mut write(args.hits)?[..], &mut write(args.log_sum_exp)?[..]];
        self.team.for_rows(targets.len(), logits.len(), outputs, |rows, [losses, hits, log_sum_exp]| {
            let (logits, targets) = (&logits[rows.start * classes..rows.end * classes], &targets[rows]);
            vectorized!(V, {
                for (row, (logits, &target)) in logits.chunks_exact(classes).zip(targets).enumerate() {
                    let Some(&own) = logits.get(target as usize) else {
                        (losses[row], hits[row], log_sum_exp[row]) = (0.0, 0.0, 0.0);
                        continue;
                    };
                    let largest = row_max::<V>(logits);
                    let mut sum = V::zero();
                    each_vector!(V, classes, |lanes| sum =
                        sum + math::exp(V::load(logits, lanes) - V::splat(largest)).keep(lanes));
                    let log_sum = sum.sum().ln();
                    (losses[row], log_sum_exp[row]) = (largest - own + log_sum, largest + log_sum);
                    let ties = logits[..target as usize].iter().fold(false, |tied, &logit| tied | (logit == own));
                    hits[row] = f32::from((own == largest) & !ties);
                }
            });
        })
    }

    pub(super) fn score_rows_backward(&self, args: &CrossEntropyBackward) -> Result<()> {
        let (classes, logits) = (args.classes, read(args.logits)?);
        let targets = read_bounded(args.targets, ("cross_entropy", "target"), classes, Some(IGNORED_TARGET))?;
        let (log_sum_exp, d_losses) = (read(args.log_sum_exp)?, read(args.d_losses)?);
        let (logits, targets, log_sum_exp, d_losses) = (&logits[..], &targets[..], &log_sum_exp[..], &d_losses[..]);
        self.team.for_rows(targets.len(), logits.len(), [&mut write(args.d_logits)?], |rows, [d_logits]| {
            vectorized!(V, {
                for (row, d_logits) in rows.zip(d_logits.chunks_exact_mut(classes)) {
                    if targets[row] == IGNORED_TARGET {
                        d_logits.fill(0.0);
                        continue;
                    }
                    let (logits, shift) = (&logits[row * classes..][..classes], V::splat(log_sum_exp[row]));
                    each_vector!(V, classes, |lanes| {
                        (math::exp(V::load(logits, lanes) - shift) * V::splat(d_losses[row])).store(d_logits, lanes)
                    });
                    d_logits[targets[row] as usize] -= d_losses[row];
                }
            });
        })
    }
}

/// Layer norm of the rows of `x`, on the calling thread.
pub(super) fn normalize<V: Simd>(x: &[f32], [weight, bias]: [&[f32]; 2], epsilon: f32, [y, moments]: [&mut [f32]; 2]) {
    let (width, per_value) = (weight.len(), 1.0 / weight.len() as f32);
    vectorized!(V, {
        // Moments for a few rows first, so that their long chains of dependent steps overlap.
        const ROWS: usize = 16;
        for ((x, y), moments) in
            x.chunks(ROWS * width).zip(y.chunks_mut(ROWS * width)).zip(moments.chunks_mut(ROWS * 2))
        {
            let moments = moments.as_chunks_mut::<2>().0;
            for (x, [mean, _]) in x.chunks_exact(width).zip(moments.iter_mut()) {
                let mut sum = V::zero();
                each_vector!(V, width, |lanes| sum = sum + V::load(x, lanes));
                *mean = sum.sum() * per_value;
            }
            for (x, [mean, precision]) in x.chunks_exact(width).zip(moments.iter_mut()) {
                let mut squares = V::zero();
                each_vector!(V, width, |lanes| {
                    let centred = (V::load(x, lanes) - V::splat(*mean)).keep(lanes);
                    squares = centred.mul_add(centred, squares);
                });
                *precision = (squares.sum() * per_value + epsilon).sqrt().recip();
            }
            for ((x, y), &[mean, precision]) in x.chunks_exact(width).zip(y.chunks_exact_mut(width)).zip(&*moments) {
                each_vector!(V, width, |lanes| {
                    let normal = (V::load(x, lanes) - V::splat(mean)) * V::splat(precision);
                    normal.mul_add(V::load(weight, lanes), V::load(bias, lanes)).store(y, lanes);
                });
            }
        }
    });
}

/// It may miss a NaN, which the sum of exponentials then finds.
#[inline(always)]
fn row_max<V: Simd>(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    let Some(last) = values.len().checked_sub(V::LANES) else {
        return values.iter().copied().fold(f32::NEG_INFINITY, larger);
    };
    // The last vector overlaps the one before, in place of a partial load.
    let whole = |at| super::simd::Lanes { at, count: V::LANES };
    let mut largest = V::load(values, whole(last));
    for at in (0..last).step_by(V::LANES) {
        largest = largest.at_least(V::load(values, whole(at)));
    }
    largest.fold(larger)
}
