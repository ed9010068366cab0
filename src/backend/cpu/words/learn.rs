//! Negative sampling: the one update behind skip-gram and CBOW, with or without subwords.
//!
//! An example has a hidden vector `h` for each input row, or one for their mean. Each of its predictions scores a true
//! output row and some noise rows `o` as `e = rate * (label - sigmoid(h . o))`, then adds `e h` to `o` and `e o` to the
//! input rows of `h`. That moves `h` by `e o` too, so it is updated in place, and the input rows are read and written
//! once an example. Several hidden vectors make a prediction together, as small matrix products (Ji et al.,
//! "Parallelizing Word2Vec in Shared and Distributed Memory").

use std::array::from_fn;
use std::ops::AddAssign;

use crate::backend::cpu::memory::{Block, Pool};
use crate::backend::cpu::simd::math::exact_sigmoid;
use crate::backend::cpu::simd::{Lanes, MAX_LANES, Simd};
use crate::error::Result;

/// The output rows that are scored together: a true one and the usual five of noise.
const GROUP: usize = 6;
/// How many output rows are asked for before they are needed.
const ROWS_AHEAD: usize = 2 * GROUP;
/// The loss takes a logarithm for each row, so only one prediction in this many is counted.
const LOSS_INTERVAL: usize = 32;

/// A matrix that threads update without locks. Rows are padded with zeros to whole cache lines.
pub(crate) struct SharedMatrix {
    values: Block<f32>,
    width: usize,
    stride: usize,
}

impl SharedMatrix {
    pub fn zeros(rows: usize, width: usize) -> Result<Self> {
        let stride = width.next_multiple_of(MAX_LANES);
        Ok(Self { values: Pool::new(1).take_zeroed(rows.saturating_mul(stride))?, width, stride })
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.values.len() / self.stride, self.width]
    }

    /// Even reading takes `&mut self`, which shows that no thread is learning.
    pub fn rows(&mut self) -> impl ExactSizeIterator<Item = &mut [f32]> {
        self.values.chunks_exact_mut(self.stride).map(|row| &mut row[..self.width])
    }

    #[inline(always)]
    fn row<V: Simd>(&self, row: u32) -> Row<V> {
        let start = self.values.shared().address(row as usize * self.stride, self.stride).cast();
        Row { start, vectors: self.stride / V::LANES }
    }

    #[inline(always)]
    fn prefetch(&self, rows: &[u32]) {
        for &row in rows {
            let start = self.values.shared().address(row as usize * self.stride, self.stride);
            (0..self.stride).step_by(MAX_LANES).for_each(|at| prefetch_to_write(start.wrapping_add(at)));
        }
    }
}

/// Takes a line from another core's cache at once; an ordinary prefetch would share it, and the write would ask again.
#[inline(always)]
fn prefetch_to_write(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and x86-64 processors that lack this one pass over it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// A row of a [`SharedMatrix`] that outlives it.
///
/// Threads race on rows by design (Recht et al., "Hogwild!"): a lost update costs less than a lock. Rust has no atomic
/// vectors, so its memory model does not cover this. Every access is volatile, no reference to a row exists
/// meanwhile, any bits are a valid f32, and no address or length depends on a value that was read.
#[derive(Clone, Copy)]
struct Row<V> {
    start: *mut V,
    vectors: usize,
}

impl<V: Simd> Row<V> {
    #[inline(always)]
    fn get(self, vector: usize) -> V {
        assert!(vector < self.vectors);
        // SAFETY: within the row, which starts on a cache line; for races see the type.
        unsafe { self.start.add(vector).read_volatile() }
    }

    #[inline(always)]
    fn set(self, vector: usize, value: V) {
        assert!(vector < self.vectors);
        // SAFETY: as in `get`.
        unsafe { self.start.add(vector).write_volatile(value) }
    }
}

/// Examples to learn from, as row numbers.
#[derive(Debug)]
pub(crate) struct Examples {
    pub inputs: Vec<u32>,
    /// For each prediction, the true row and then the noise. Noise that equals the true row is ignored.
    pub outputs: Vec<u32>,
    rows_per_prediction: usize,
    is_averaged: bool,
    /// Where each example ends in `inputs` and in `outputs`.
    ends: Vec<[usize; 2]>,
}

impl Examples {
    /// Unless an example `is_averaged`, each of its input rows makes all its predictions.
    pub fn new(negatives: usize, is_averaged: bool) -> Self {
        Self {
            inputs: Vec::new(),
            outputs: Vec::new(),
            rows_per_prediction: 1 + negatives,
            is_averaged,
            ends: Vec::new(),
        }
    }

    /// Makes one example of the rows that were pushed since the last.
    pub fn end_example(&mut self) {
        self.ends.push([self.inputs.len(), self.outputs.len()]);
    }

    #[cfg(test)]
    pub fn ends(&self) -> &[[usize; 2]] {
        &self.ends
    }

    pub fn clear(&mut self) {
        self.inputs.clear();
        self.outputs.clear();
        self.ends.clear();
    }
}

/// The loss of a sample of the predictions, in nats.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Loss {
    pub sum: f64,
    pub predictions: u64,
}

impl AddAssign for Loss {
    fn add_assign(&mut self, other: Self) {
        (self.sum, self.predictions) = (self.sum + other.sum, self.predictions + other.predictions);
    }
}

#[inline(always)]
pub(super) fn learn<V: Simd>(input: &SharedMatrix, output: &SharedMatrix, examples: &Examples, rate: f32) -> Loss {
    assert_eq!(input.stride, output.stride);
    let Examples { inputs, outputs, rows_per_prediction, is_averaged, ends } = examples;
    let vectors = input.stride / V::LANES;
    let (mut hidden, mut before, mut errors) = (Vec::new(), Vec::new(), Vec::new());
    let (mut loss, mut predictions) = (Loss::default(), 0);
    let ([mut input_start, mut output_start], mut prefetched) = ([0, 0], 0);

    for (example, &[input_end, output_end]) in ends.iter().enumerate() {
        let rows = &inputs[input_start..input_end];
        if let Some(&[next_end, _]) = ends.get(example + 1) {
            input.prefetch(&inputs[input_end..next_end]);
        }
        let (count, rows_each) = if *is_averaged { (1, rows.len()) } else { (rows.len(), 1) };
        if errors.len() < count {
            errors.resize(count, [0.0; GROUP]);
            hidden.resize(count * vectors, V::zero());
            before.resize(count * vectors, V::zero());
        }
        let (hidden, errors) = (&mut hidden[..count * vectors], &mut errors[..count]);
        for at in 0..count {
            let (hidden, before) = (&mut hidden[at * vectors..][..vectors], &mut before[at * vectors..][..vectors]);
            average(input, &rows[at * rows_each..][..rows_each], hidden, before);
        }
        while output_start < output_end {
            let targets = &outputs[output_start..][..*rows_per_prediction];
            output_start += targets.len();
            let wanted = outputs.len().min(output_start + ROWS_AHEAD);
            output.prefetch(&outputs[std::mem::replace(&mut prefetched, wanted)..wanted]);
            let is_counted = predictions % LOSS_INTERVAL == 0;
            for (index, group) in targets.chunks(GROUP).enumerate() {
                step(output, group, (targets[0], index == 0), hidden, errors, rate);
                for errors in errors.iter().filter(|_| is_counted) {
                    loss.sum -=
                        errors.iter().map(|error| 1.0 + 1e-6 - f64::from(error.abs() / rate)).product::<f64>().ln();
                }
            }
            loss.predictions += if is_counted { count as u64 } else { 0 };
            predictions += 1;
        }
        for (index, &row) in rows.iter().enumerate() {
            let (row, start) = (input.row::<V>(row), if *is_averaged { 0 } else { index * vectors });
            for (vector, (&hidden, &before)) in hidden[start..][..vectors].iter().zip(&before[start..]).enumerate() {
                row.set(vector, row.get(vector) + (hidden - before));
            }
        }
        input_start = input_end;
    }
    loss
}

/// Sets `mean` and `copy` to the mean of `rows`.
#[inline(always)]
fn average<V: Simd>(matrix: &SharedMatrix, rows: &[u32], mean: &mut [V], copy: &mut [V]) {
    let share = V::splat(1.0 / rows.len() as f32);
    for (vector, (mean, copy)) in mean.iter_mut().zip(copy).enumerate() {
        let mut sum = V::zero();
        for &row in rows {
            sum = sum + matrix.row::<V>(row).get(vector);
        }
        (*mean, *copy) = (sum * share, sum * share);
    }
}

/// Learns from up to [`GROUP`] output rows, and leaves each hidden vector's `e` for them in `errors`.
#[inline(always)]
fn step<V: Simd>(
    output: &SharedMatrix,
    group: &[u32],
    (truth, starts_with_truth): (u32, bool),
    hidden: &mut [V],
    errors: &mut [[f32; GROUP]],
    rate: f32,
) {
    // A short group is filled up with the true row, which counts for nothing as noise.
    let (mut rows, mut labels, mut rates) = ([output.row::<V>(truth); GROUP], [0.0; GROUP], [0.0; GROUP]);
    for (at, &id) in group.iter().enumerate().take(GROUP) {
        (rows[at].start, rates[at]) = (output.row(id).start, if id == truth { 0.0 } else { rate });
    }
    if starts_with_truth {
        (labels[0], rates[0]) = (1.0, rate);
    }
    let vectors = rows[0].vectors;
    for (at, errors) in errors.iter_mut().enumerate() {
        let mut sums = [V::zero(); 8];
        for (vector, &hidden) in hidden[at * vectors..][..vectors].iter().enumerate() {
            for row in 0..GROUP {
                sums[row] = rows[row].get(vector).mul_add(hidden, sums[row]);
            }
        }
        let chances = sigmoid_of_sums(sums);
        *errors = from_fn(|row| (labels[row] - chances[row]) * rates[row]);
    }
    for vector in 0..vectors {
        let (mut values, mut changes) = ([V::zero(); GROUP], [V::zero(); GROUP]);
        for row in 0..GROUP {
            values[row] = rows[row].get(vector);
        }
        for (at, errors) in errors.iter().enumerate() {
            let before = hidden[at * vectors + vector];
            let mut after = before;
            for row in 0..GROUP {
                after = values[row].mul_add(V::splat(errors[row]), after);
                changes[row] = before.mul_add(V::splat(errors[row]), changes[row]);
            }
            hidden[at * vectors + vector] = after;
        }
        // Read again, as a noise row may occur twice.
        for row in 0..GROUP {
            rows[row].set(vector, rows[row].get(vector) + changes[row]);
        }
    }
}

/// The sigmoid of the sum of each vector's lanes. Interleaving two vectors and adding the results halves the lanes
/// that each takes up, so eight sums cost seven such merges, and share one sigmoid.
#[inline(always)]
fn sigmoid_of_sums<V: Simd>(mut sums: [V; 8]) -> [f32; 8] {
    let mut count = sums.len();
    for _ in 0..V::LANES.ilog2() {
        let half = count / 2;
        count = half.max(1);
        for at in 0..count {
            let (lower, upper) = sums[at].interleave(sums[at + half]);
            sums[at] = lower + upper;
        }
    }
    let mut lanes = [0.0; MAX_LANES];
    for (at, &sum) in sums[..count].iter().enumerate() {
        exact_sigmoid(sum).store(&mut lanes, Lanes { at: at * V::LANES, count: V::LANES });
    }
    from_fn(|at| lanes[at % count * V::LANES + at / count * V::LANES.div_ceil(8)])
}

#[cfg(test)]
mod tests {
    use super::super::WordKernels;
    use super::*;
    use crate::Rng;

    type Plain = Vec<Vec<f64>>;

    /// One prediction as word2vec and fastText make it. Returns its loss.
    fn predict(input: &mut Plain, output: &mut Plain, rows: &[u32], targets: &[u32], rate: f64) -> f64 {
        let width = input[0].len();
        let mean = |at| rows.iter().map(|&row| input[row as usize][at]).sum::<f64>() / rows.len() as f64;
        let (hidden, mut gradient, mut loss) = ((0..width).map(mean).collect::<Vec<_>>(), vec![0.0; width], 0.0);
        for (index, &target) in targets.iter().enumerate().filter(|&(index, &id)| index == 0 || id != targets[0]) {
            let row = &mut output[target as usize];
            let score: f64 = row.iter().zip(&hidden).map(|(a, b)| a * b).sum();
            let error = f64::from(index == 0) - 1.0 / (1.0 + (-score).exp());
            loss -= (1.0 - error.abs()).ln();
            for at in 0..width {
                gradient[at] += rate * error * row[at];
                row[at] += rate * error * hidden[at];
            }
        }
        rows.iter().for_each(|&row| (0..width).for_each(|at| input[row as usize][at] += gradient[at]));
        loss
    }

    #[test]
    fn every_instruction_set_follows_the_plain_update() {
        // Past one group or one hidden vector, the order of the updates differs, by the square of the rate.
        let cases = [
            (5, 1, true, 0.1, 1e-6),
            (100, 5, true, 0.1, 1e-6),
            (33, 3, true, 0.1, 1e-6),
            (20, 13, true, 0.001, 1e-5),
            (40, 5, false, 0.001, 1e-5),
        ];
        for (kernels, case) in WordKernels::available().flat_map(|set| cases.map(|case| (set, case))) {
            let (width, negatives, is_averaged, rate, tolerance) = case;
            let mut rng = Rng::new(3);
            let mut matrices = [(); 2].map(|()| SharedMatrix::zeros(20, width).unwrap());
            let [mut input, mut output] = matrices.each_mut().map(|matrix| {
                matrix.rows().flatten().for_each(|value| *value = rng.symmetric(0.5));
                matrix.rows().map(|row| row.iter().map(|&value| value.into()).collect()).collect::<Plain>()
            });
            let (mut examples, mut losses) = (Examples::new(negatives, is_averaged), Vec::new());
            for (rows, predictions) in [(&[3, 7, 19][..], 3), (&[7], 1), (&[0, 3], 2)] {
                examples.inputs.extend(rows);
                for prediction in 0..predictions {
                    let mut targets: Vec<u32> = (0..20).collect();
                    rng.shuffle(&mut targets);
                    if prediction == 1 {
                        targets[negatives] = targets[0];
                    }
                    examples.outputs.extend(&targets[..=negatives]);
                    let each = rows.chunks(if is_averaged { rows.len() } else { 1 });
                    losses.push(
                        each.map(|rows| predict(&mut input, &mut output, rows, &targets[..=negatives], rate))
                            .sum::<f64>(),
                    );
                }
                examples.end_example();
            }
            let loss = kernels.learn(&matrices[0], &matrices[1], &examples, rate as f32);
            assert_eq!(loss.predictions, if is_averaged { 1 } else { 3 });
            assert!((loss.sum / losses[0] - 1.0).abs() < 1e-3, "{loss:?} {losses:?}");
            for (ours, plain) in matrices.iter_mut().zip([input, output]) {
                for (&mut ours, plain) in ours.rows().flatten().zip(plain.concat()) {
                    assert!((f64::from(ours) - plain).abs() < tolerance, "{kernels:?} {case:?}: {ours} {plain}");
                }
            }
        }
    }
}
