//! The fused output layer: projection, softmax, loss and all three gradients, for a chunk of rows at a time.
//!
//! A chunk's logits lie class by class, so that a vector holds several rows and the weights are read in place. They
//! are made in blocks of classes and exponentiated at once, each block against its own maximum. When all blocks have
//! given their sums, a second pass scales each to probabilities and feeds it to both backward products. Workers own
//! blocks, so they share no part of the weights' gradient.

use std::ops::Range;

use super::Cpu;
use super::gemm::{
    Addend, Left, Output, PRODUCTS_PER_WORKER, PanelLayout, TILE_ROWS, WeightView, Weights, left_words, multiply,
    prepare_left, row_stride,
};
use super::memory::{Block, Pool, Shared};
use super::simd::{Lanes, MAX_LANES, Simd, math, vectorized};
use super::storage::{read, read_bounded, read_optional, write};
use super::team::{Barrier, share};
use crate::backend::kernel::IGNORED_TARGET;
use crate::backend::output::OutputLoss;
use crate::error::Result;

/// Few enough that a block's logits and weights stay in a core's cache.
const BLOCK_CLASSES: usize = 16 * TILE_ROWS;
/// Enough that reading the weights, and adding to their gradient, cost little beside the products.
const CHUNK_ROWS: usize = 192;
/// A very large vocabulary gets fewer rows, to stay below this.
const CHUNK_LOGITS: usize = 8 << 20;

/// What the workers share. Between two barriers each value has one writer, or only readers.
struct Layer<'a> {
    width: usize,
    x: &'a [f32],
    weight: &'a [f32],
    bias: &'a [f32],
    targets: &'a [u32],
    target_logits: Option<&'a [f32]>,
    /// The most rows in a chunk, in whole vectors.
    capacity: usize,
    /// From one class's logits to the next one's.
    stride: usize,
    /// [blocks, 2, stride]: each row's largest logit, and its sum of exponentials against that.
    summaries: Block<f32>,
    /// Each row's target's logit, and 1 if it is above all before it in its block.
    picks: Block<[f32; 2]>,
    /// [workers, capacity, width]: each worker's part of the chunk's dx.
    dx_parts: Block<f32>,
    zeros: Block<f32>,
    losses: Shared<'a, f32>,
    hits: Shared<'a, f32>,
    gradients: Option<[Shared<'a, f32>; 3]>,
    workers: usize,
    barrier: Barrier<'a>,
}

impl Layer<'_> {
    fn blocks(&self) -> usize {
        self.bias.len().div_ceil(BLOCK_CLASSES)
    }

    /// Empty past the last block.
    fn classes(&self, block: usize) -> Range<usize> {
        (block * BLOCK_CLASSES).min(self.bias.len())..((block + 1) * BLOCK_CLASSES).min(self.bias.len())
    }

    fn weights(&self, block: usize) -> &[f32] {
        let classes = self.classes(block);
        &self.weight[classes.start * self.width..classes.end * self.width]
    }

    /// Zeros past the chunk's last row.
    fn input(&self, rows: &[usize], index: usize) -> &[f32] {
        rows.get(index).map_or(&self.zeros[..], |row| &self.x[row * self.width..][..self.width])
    }

    /// The index of each row whose target is among `classes`, with the target's place there.
    fn targets_in(&self, rows: &[usize], classes: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        let places = rows.iter().map(move |&row| (self.targets[row] as usize).wrapping_sub(classes.start));
        places.enumerate().filter(move |&(_, place)| place < classes.end - classes.start)
    }
}

impl<V: Simd> Cpu<V> {
    pub(super) fn score_outputs(&self, args: &OutputLoss) -> Result<()> {
        let (width, classes) = (args.width, args.bias.len());
        let (x, weight, bias) = (read(args.x)?, read(args.weight)?, read(args.bias)?);
        let targets = read_bounded(args.targets, ("cross_entropy", "target"), classes, Some(IGNORED_TARGET))?;
        let (target_logits, mut losses, mut hits) =
            (read_optional(args.target_logits)?, write(args.losses)?, write(args.hits)?);
        let mut gradients = match args.gradients {
            Some([dx, d_weight, d_bias]) => Some([write(dx)?, write(d_weight)?, write(d_bias)?]),
            None => None,
        };
        let scored: Vec<usize> = (0..targets.len()).filter(|&row| targets[row] != IGNORED_TARGET).collect();
        [&mut losses, &mut hits].into_iter().for_each(|values| values.fill(0.0));
        if let Some([dx, d_weight, d_bias]) = &mut gradients {
            d_bias.fill(0.0);
            if scored.len() < targets.len() {
                dx.fill(0.0);
            }
            if scored.is_empty() {
                d_weight.fill(0.0);
            }
        }
        if scored.is_empty() {
            return Ok(());
        }

        let chunks = scored.len().div_ceil((CHUNK_LOGITS / classes).clamp(2 * MAX_LANES, CHUNK_ROWS));
        let capacity = scored.len().div_ceil(chunks).next_multiple_of(MAX_LANES);
        let (blocks, stride) = (classes.div_ceil(BLOCK_CLASSES), row_stride::<f32>(capacity));
        let workers = self.team.workers_for(capacity.saturating_mul(weight.len()), PRODUCTS_PER_WORKER).min(blocks);
        let layer = Layer {
            width,
            x: &x,
            weight: &weight,
            bias: &bias,
            targets: &targets,
            target_logits: target_logits.as_deref(),
            capacity,
            stride,
            summaries: self.pool.take(blocks * 2 * stride)?,
            picks: self.pool.take(capacity)?,
            dx_parts: self.pool.take(if gradients.is_some() { workers * capacity * width } else { 0 })?,
            zeros: self.pool.take_zeroed(width)?,
            losses: Shared::new(&mut losses),
            hits: Shared::new(&mut hits),
            gradients: gradients.as_mut().map(|all| all.each_mut().map(|values| Shared::new(values))),
            workers,
            barrier: self.team.barrier(workers),
        };
        self.team.run(workers, &|index| {
            let view = WeightView::whole(classes, width, false);
            let packed = layer.gradients.map(|_| Weights::<V>::of(&self.pool, &weight, view)).transpose()?;
            let mut worker = Worker::new(&layer, index, packed, &self.pool)?;
            scored.chunks(capacity).enumerate().try_for_each(|(chunk, rows)| worker.run(rows, chunk == 0))
        })
    }
}

struct Worker<'a, V> {
    layer: &'a Layer<'a>,
    index: usize,
    blocks: Range<usize>,
    /// For dx; `None` without gradients.
    packed_weights: Option<Weights<V>>,
    /// All its blocks, or without gradients one at a time.
    logits: Block<f32>,
    packed_inputs: Block<f32>,
    left: Block<f32>,
    /// Per row: the largest logit, the sum of exponentials against it, and a block's factor to probabilities.
    totals: [Block<f32>; 3],
}

/// The vectors that cover `len` values, which are a whole number of them.
#[inline(always)]
fn vectors<V: Simd>(len: usize) -> impl Iterator<Item = Lanes> {
    (0..len / V::LANES).map(|vector| Lanes { at: vector * V::LANES, count: V::LANES })
}

impl<'a, V: Simd> Worker<'a, V> {
    fn new(
        layer: &'a Layer<'a>,
        index: usize,
        packed_weights: Option<Weights<V>>,
        pool: &std::sync::Arc<Pool>,
    ) -> Result<Self> {
        let (&Layer { width, capacity, stride, .. }, blocks) = (layer, share(layer.blocks(), index, layer.workers));
        let inputs = PanelLayout::<V>::new(width, capacity).words().max(PanelLayout::<V>::new(capacity, width).words());
        let left = left_words::<V>([BLOCK_CLASSES, width.max(capacity)], false);
        Ok(Self {
            logits: pool.take(if packed_weights.is_some() { blocks.len() } else { 1 } * BLOCK_CLASSES * stride)?,
            packed_inputs: pool.take(inputs)?,
            left: pool.take(left.max(left_words::<V>([capacity, BLOCK_CLASSES], true)))?,
            totals: [pool.take(capacity)?, pool.take(capacity)?, pool.take(capacity)?],
            layer,
            index,
            blocks,
            packed_weights,
        })
    }

    fn run(&mut self, rows: &[usize], is_first: bool) -> Result<()> {
        let (layer, own_rows) = (self.layer, share(rows.len(), self.index, self.layer.workers));
        self.forward(rows);
        layer.barrier.wait()?;
        let (summaries, picks) = (&layer.summaries[..], &layer.picks[..]);
        self.merge(rows.len().next_multiple_of(MAX_LANES), summaries);
        let [largest, sums, _] = &self.totals;
        for index in own_rows.clone() {
            let (row, [own, leads_block]) = (rows[index], picks[index]);
            let mut earlier_blocks = 0..layer.targets[row] as usize / BLOCK_CLASSES;
            let leads = leads_block == 1.0 && own == largest[index];
            let is_hit = leads && earlier_blocks.all(|block| summaries[2 * block * layer.stride + index] < own);
            // SAFETY: the workers' rows are disjoint.
            let (loss, hit) = unsafe { (layer.losses.part_mut(row, 1), layer.hits.part_mut(row, 1)) };
            (loss[0], hit[0]) = (largest[index] - own + sums[index].ln(), f32::from(is_hit));
        }
        self.backward(rows, summaries, is_first);
        layer.barrier.wait()?;
        if let Some([dx, ..]) = layer.gradients {
            for index in own_rows {
                // SAFETY: the workers' rows are disjoint, and the parts are not written before the next barrier.
                let total = unsafe { dx.part_mut(rows[index] * layer.width, layer.width) };
                let mut parts = layer.dx_parts.chunks_exact(layer.width).skip(index).step_by(layer.capacity);
                total.copy_from_slice(parts.next().expect("there is a worker"));
                parts.for_each(|part| total.iter_mut().zip(part).for_each(|(total, part)| *total += part));
            }
        }
        Ok(())
    }

    /// Leaves each own block's exponentials, summary and picks.
    fn forward(&mut self, rows: &[usize]) {
        let (layer, columns) = (self.layer, rows.len().next_multiple_of(MAX_LANES));
        let &Layer { width, stride, .. } = layer;
        let inputs = PanelLayout::<V>::new(width, columns)
            .pack_all_columns(&mut self.packed_inputs, |index| layer.input(rows, index));
        for block in self.blocks.clone() {
            let (classes, place) =
                (layer.classes(block), self.packed_weights.as_ref().map(|_| block - self.blocks.start));
            let bias = &layer.bias[classes.clone()];
            let logits = &mut self.logits[place.unwrap_or(0) * BLOCK_CLASSES * stride..][..bias.len() * stride];
            let weights = prepare_left::<V>((layer.weights(block), width), [bias.len(), width], false, &mut self.left);
            let output = Output::new(logits, bias.len(), stride, Addend::Nothing);
            multiply(weights, inputs, output.fetching(layer.weights(block + 1)));

            for (index, target) in layer.targets_in(rows, classes) {
                if let Some(given) = layer.target_logits {
                    logits[target * stride + index] = given[rows[index]] - bias[target];
                }
                let logit = |class: usize| logits[class * stride + index] + bias[class];
                let own = logit(target);
                // SAFETY: a row's target lies in one block, and nobody reads before the barrier.
                let pick = unsafe { layer.picks.shared().part_mut(index, 1) };
                pick[0] = [own, f32::from((0..target).all(|class| logit(class) < own))];
            }
            // SAFETY: the block is this worker's, and nobody reads before the barrier.
            let summary = unsafe { layer.summaries.shared().part_mut(2 * block * stride, 2 * stride) };
            vectorized!(V, {
                for lanes in vectors::<V>(columns) {
                    // Finite, so that a block of minus infinities adds 0 and not NaN.
                    let (mut largest, mut sum) = (V::splat(f32::MIN), V::zero());
                    for (logits, &bias) in logits.chunks_exact(stride).zip(bias) {
                        largest = largest.at_least(V::load(logits, lanes) + V::splat(bias));
                    }
                    for (logits, &bias) in logits.chunks_exact_mut(stride).zip(bias) {
                        let power = math::exp(V::load(logits, lanes) + V::splat(bias) - largest);
                        power.store(logits, lanes);
                        sum = sum + power;
                    }
                    largest.store(summary, lanes);
                    sum.store(summary, lanes.shifted(stride));
                }
            });
        }
    }

    fn merge(&mut self, columns: usize, summaries: &[f32]) {
        let (stride, [largest, sums, _]) = (self.layer.stride, &mut self.totals);
        vectorized!(V, {
            for lanes in vectors::<V>(columns) {
                let (mut most, mut sum) = (V::splat(f32::MIN), V::zero());
                for summary in summaries.chunks_exact(2 * stride) {
                    most = most.at_least(V::load(summary, lanes));
                }
                for summary in summaries.chunks_exact(2 * stride) {
                    sum =
                        math::exp(V::load(summary, lanes) - most).mul_add(V::load(summary, lanes.shifted(stride)), sum);
                }
                most.store(largest, lanes);
                sum.store(sums, lanes);
            }
        });
    }

    /// Adds to the gradients of its own classes, and leaves its part of dx.
    fn backward(&mut self, rows: &[usize], summaries: &[f32], is_first: bool) {
        let (layer, columns) = (self.layer, rows.len().next_multiple_of(MAX_LANES));
        let (Some([_, d_weight, d_bias]), Some(weights)) = (layer.gradients, &self.packed_weights) else { return };
        let (&Layer { width, stride, capacity, .. }, [largest, sums, factors]) = (layer, &mut self.totals);
        let layout = PanelLayout::<V>::new(rows.len(), width);
        let inputs = layout.pack_all_rows(&mut self.packed_inputs, |index| layer.input(rows, index).into());
        // SAFETY: the part is this worker's, and all had read it when they came to the last barrier.
        let dx = unsafe { layer.dx_parts.shared().part_mut(self.index * capacity * width, capacity * width) };
        for block in self.blocks.clone() {
            let (classes, start) = (layer.classes(block), (block - self.blocks.start) * BLOCK_CLASSES * stride);
            let (d_logits, later) = self.logits[start..].split_at_mut(classes.len() * stride);
            // SAFETY: these are the worker's own classes.
            let (d_weight, d_bias) = unsafe {
                (
                    d_weight.part_mut(classes.start * width, classes.len() * width),
                    d_bias.part_mut(classes.start, classes.len()),
                )
            };
            let (summary, factors) = (&summaries[2 * block * stride..][..stride], &mut factors[..columns]);
            vectorized!(V, {
                for lanes in vectors::<V>(columns) {
                    (math::exp(V::load(summary, lanes) - V::load(largest, lanes)) / V::load(sums, lanes))
                        .store(factors, lanes);
                }
                factors[rows.len()..].fill(0.0);
                if layer.target_logits.is_some() {
                    layer
                        .targets_in(rows, classes.clone())
                        .for_each(|(index, target)| d_logits[target * stride + index] = 0.0);
                }
                for (d_logits, d_bias) in d_logits.chunks_exact_mut(stride).zip(d_bias.iter_mut()) {
                    let (d_logits, mut sum) = (&mut d_logits[..columns], V::zero());
                    for lanes in vectors::<V>(columns) {
                        let probability = V::load(d_logits, lanes) * V::load(factors, lanes);
                        probability.store(d_logits, lanes);
                        sum = sum + probability;
                    }
                    *d_bias += sum.sum();
                }
            });
            for (index, target) in layer.targets_in(rows, classes.clone()).filter(|_| layer.target_logits.is_none()) {
                d_logits[target * stride + index] -= 1.0;
                d_bias[target] -= 1.0;
            }

            let by_row = match V::MIXED {
                true => prepare_left::<V>((d_logits, stride), [rows.len(), classes.len()], true, &mut self.left),
                false => Left::columns(d_logits, stride),
            };
            let output = Output::new(dx, rows.len(), width, Addend::output_if(block > self.blocks.start));
            multiply(by_row, weights.panels().block(0..layout.panels(), classes.clone()), output);
            let by_class = prepare_left::<V>((d_logits, stride), [classes.len(), rows.len()], false, &mut self.left);
            let output = Output::new(d_weight, classes.len(), width, Addend::output_if(!is_first));
            multiply(by_class, inputs, output.fetching(&later[..later.len().min(BLOCK_CLASSES * stride)]));
        }
    }
}
