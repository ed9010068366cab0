//! How a layer's work is divided, and the order in which its tokens are visited.
//!
//! Rows are dealt into *groups*, which never meet. A *crew* of workers takes one group and direction at a time.
//! Its members split the hidden units, so that each keeps a slice of the weights in its own cache, and meet at a
//! barrier after every step. Small layers have crews of one.

use std::ops::Range;

use crate::backend::cpu::CACHED_WEIGHT_BYTES;
use crate::backend::cpu::gemm::{PRODUCTS_PER_WORKER, TILE_ROWS};
use crate::backend::cpu::simd::{MAX_LANES, Simd};
use crate::backend::cpu::team::{Team, share};
use crate::backend::recurrent::LayerShape;

/// More rows than this would push a step's sums out of the cache.
const MAX_GROUP_ROWS: usize = 16 * TILE_ROWS;
/// A member with less of the recurrent weights would spend longer at the barrier than on its product.
const MIN_MEMBER_BYTES: usize = 96 << 10;

/// A way to divide a layer that `--kernel` can force.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::backend::cpu) enum Division {
    /// Crews of one.
    Rows,
    /// One crew of all workers.
    Units,
}

impl Division {
    pub const ALL: [Self; 2] = [Self::Rows, Self::Units];

    pub fn name(self) -> &'static str {
        if self == Self::Rows { "rows" } else { "units" }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Split {
    pub crews: usize,
    pub members: usize,
}

impl Split {
    pub fn choose<V: Simd>(shape: &LayerShape, team: &Team, forced: Option<Division>) -> Self {
        let weights = shape.cell.gates() * shape.hidden * shape.hidden;
        let work = weights.saturating_mul(shape.steps * shape.batch.max(TILE_ROWS));
        let workers = if forced.is_some() { team.available() } else { team.workers_for(work, PRODUCTS_PER_WORKER) };
        let bytes = weights * size_of::<V::Operand>();
        let wanted = match forced {
            Some(Division::Rows) => 1,
            Some(Division::Units) => workers,
            None => {
                let for_idle_workers = workers.div_ceil(shape.batch.div_ceil(TILE_ROWS / 2));
                for_idle_workers.max(bytes.div_ceil(CACHED_WEIGHT_BYTES)).min(bytes / MIN_MEMBER_BYTES)
            }
        };
        let most = wanted.min(shape.hidden.div_ceil(MAX_LANES)).clamp(1, workers);
        // Whole crews must use up the workers.
        let crews = workers.div_ceil(most).min(shape.batch);
        Self { crews, members: most.min(workers / crews) }
    }

    pub fn workers(&self) -> usize {
        self.crews * self.members
    }

    /// The hidden units of one member.
    pub fn units(&self, hidden: usize, member: usize) -> Range<usize> {
        let vectors = share(hidden.div_ceil(MAX_LANES), member, self.members);
        vectors.start * MAX_LANES..(vectors.end * MAX_LANES).min(hidden)
    }

    /// Group `g` belongs to crew `g % crews`. Dealing rows in order of length gives all groups equal work.
    pub fn groups(&self, shape: &LayerShape, lengths: Option<&[u32]>) -> Vec<Group> {
        let length = |row: usize| lengths.map_or(shape.steps, |lengths| lengths[row] as usize);
        let mut order: Vec<usize> = (0..shape.batch).collect();
        order.sort_by_key(|&row| std::cmp::Reverse(length(row)));
        let count = shape.batch.div_ceil(MAX_GROUP_ROWS).next_multiple_of(self.crews).min(shape.batch);
        let group = |index: usize| {
            let rows: Vec<usize> = match lengths {
                Some(_) => order[index..].iter().copied().step_by(count).collect(),
                None => share(shape.batch, index, count).collect(),
            };
            let lengths: Vec<usize> = rows.iter().map(|&row| length(row)).collect();
            let mut first_tokens = vec![0];
            for step in 0..lengths[0] {
                first_tokens.push(first_tokens[step] + lengths.partition_point(|&length| length > step));
            }
            Group { rows, lengths, first_tokens, batch: shape.batch }
        };
        (0..count).map(group).collect()
    }
}

/// Rows by falling length; a row's place in that order is its *rank*. So each step runs on the first few ranks, and
/// the real tokens are numbered step by step with no gaps.
pub(super) struct Group {
    pub rows: Vec<usize>,
    pub lengths: Vec<usize>,
    /// The number of each step's first token, then the count of all.
    pub first_tokens: Vec<usize>,
    batch: usize,
}

impl Group {
    pub fn steps(&self) -> usize {
        self.lengths[0]
    }

    pub fn tokens(&self, steps: &Range<usize>) -> Range<usize> {
        self.first_tokens[steps.start]..self.first_tokens[steps.end]
    }

    /// How many rows take part in `step`.
    pub fn active(&self, step: usize) -> usize {
        self.first_tokens[step + 1] - self.first_tokens[step]
    }

    /// Where a token lies in a `[steps, batch]` array.
    #[inline(always)]
    pub fn position(&self, direction: usize, step: usize, rank: usize) -> usize {
        let time = if direction == 0 { step } else { self.lengths[rank] - 1 - step };
        time * self.batch + self.rows[rank]
    }

    /// The step and rank of each token of `steps`, in order.
    pub fn places(&self, steps: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        steps.flat_map(|step| (0..self.active(step)).map(move |rank| (step, rank)))
    }

    /// The positions past each row's length.
    pub fn padding(&self, steps: usize) -> impl Iterator<Item = usize> {
        let rows = self.rows.iter().zip(&self.lengths);
        rows.flat_map(move |(&row, &length)| (length..steps).map(move |time| time * self.batch + row))
    }

    /// The size of the largest of [`Self::chunks`].
    pub fn chunk_tokens(&self, wanted: usize) -> usize {
        wanted.max(self.rows.len()).min(self.first_tokens[self.steps()])
    }

    /// Runs of steps of at most `wanted` tokens, or of one step.
    pub fn chunks(&self, wanted: usize) -> Vec<Range<usize>> {
        let (mut chunks, mut start) = (Vec::new(), 0);
        while start < self.steps() {
            let fitting = self.first_tokens.partition_point(|&first| first <= self.first_tokens[start] + wanted) - 1;
            chunks.push(start..fitting.max(start + 1));
            start = fitting.max(start + 1);
        }
        chunks
    }
}
